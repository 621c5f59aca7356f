add_library(graft_mpi MODULE ${mpi_sources} ../communicator.cc)
target_link_libraries(graft_mpi PRIVATE graft_base MPI::MPI_CXX)
target_link_options(graft_mpi PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)
