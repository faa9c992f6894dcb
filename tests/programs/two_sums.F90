! Two lines that call one function. -DF08 picks the mpi_f08 bindings, and -DHEADER mpif.h.
program two_sums
#if defined(F08)
  use mpi_f08
#elif !defined(HEADER)
  use mpi
#endif
  implicit none
#ifdef HEADER
  include 'mpif.h'
#endif
  integer :: step, error, ones(4) = 1, sums(4)

  call MPI_Init(error)
  do step = 1, 7
    call MPI_Allreduce(ones, sums, 4, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error) ! @often
  end do
  call MPI_Allreduce(ones, sums, 1, MPI_INTEGER, MPI_MAX, MPI_COMM_WORLD, error) ! @once
  call MPI_Finalize(error)
end program
