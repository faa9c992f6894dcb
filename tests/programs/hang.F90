! Rank 1 waits for a message that is never sent, and the others in a barrier. -DF08 picks the mpi_f08 bindings.
program hang
#ifdef F08
  use mpi_f08
#else
  use mpi
#endif
  implicit none
  integer :: rank, value, error

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  print *, rank, getpid()
  flush(6)
  if (rank == 1) then
    call MPI_Recv(value, 1, MPI_INTEGER, 0, 77, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error) ! @recv
  end if
  call MPI_Barrier(MPI_COMM_WORLD, error) ! @barrier
  call MPI_Finalize(error)
end program
