graft_layer(grammar graft_tokenizer)
