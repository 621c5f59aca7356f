graft_layer(config graft_train yaml-cpp)
