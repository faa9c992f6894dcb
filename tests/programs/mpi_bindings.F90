! On two ranks: the calls of mpi_bindings.c, through the binding that -DMPIF_H, -DUSE_MPI or -DUSE_MPI_F08 picks.
program bindings
#if defined(USE_MPI_F08)
  use mpi_f08
  implicit none
  type(MPI_Datatype) :: vector
  type(MPI_Request) :: request
#else
#if defined(USE_MPI)
  use mpi
  implicit none
#else
  implicit none
  include 'mpif.h'
#endif
  integer :: vector, request
#endif
  integer :: rank, i, error, out(64) = 0, in(64), counts(2) = 3, places(2) = [0, 3]
  integer(MPI_ADDRESS_KIND) :: bound
  logical :: found
  double precision, volatile :: now

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, bound, found, error)
  do i = 1, 100
    call MPI_Alltoall(out, 2, MPI_INTEGER, in, 2, MPI_INTEGER, MPI_COMM_SELF, error)
  end do
  call MPI_Alltoallv(out, counts, places, MPI_INTEGER, in, counts, places, MPI_INTEGER, MPI_COMM_WORLD, error)
  call MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, in, 5, MPI_INTEGER, MPI_COMM_WORLD, error)
  call MPI_Type_vector(3, 2, 4, MPI_INTEGER, vector, error)
  call MPI_Type_commit(vector, error)
  call MPI_Irecv(in, 7, MPI_INTEGER, 1 - rank, 0, MPI_COMM_WORLD, request, error)
  call MPI_Send(out, 1, vector, 1 - rank, 0, MPI_COMM_WORLD, error)
  call MPI_Wait(request, MPI_STATUS_IGNORE, error)
  call MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN, error)
  call MPI_Ssend(out, 1, MPI_INTEGER, 1 - rank, -5, MPI_COMM_WORLD, error)
  now = MPI_Wtime()
  call MPI_Barrier(MPI_COMM_WORLD, error)
  call MPI_Finalize(error)
end program
