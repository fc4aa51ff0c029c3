project:
  output-dir: _docs

website:
  title: "ltmed"
  site-url: "/"
  description: "Compare long-tail methods for medical image classification in one call"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
