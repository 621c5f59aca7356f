graft_layer(chat graft_jinja graft_grammar)
