graft_layer(data graft_ops graft_chat ZLIB::ZLIB)
graft_embed_text(graft_data columnar_rows.py)
