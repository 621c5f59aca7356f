graft_layer(server graft_api Boost::headers)
graft_embed_text(graft_server page/index.html page/page.css page/page.js)
