graft_layer(families graft_formats graft_text)
