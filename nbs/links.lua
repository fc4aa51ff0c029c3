-- nbdev links each definition to a hosted repository, and each private name to a heading. The site has neither.
function Link(link)
  if link.target:match("^[./]*blob/main/") then return {} end
  if link.target:match("%.html#_") then return link.content end
end
