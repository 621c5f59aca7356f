graft_layer(usage graft_text)
