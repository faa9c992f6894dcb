! Rank 1 spends three times as long in `sweep`, a module's procedure, which an OpenMP worker runs.
module work
  implicit none
  double precision, volatile :: sink = 0
contains
  subroutine sweep(rounds)
    integer, intent(in) :: rounds
    integer :: i
    do i = 1, rounds; sink = sink * 1.0000001d0 + 1; end do ! @sweep
  end subroutine
end module

program late_rank
  use mpi
  use omp_lib
  use work
  implicit none
  integer :: rank, error, level
  double precision :: began
  logical :: done = .false.

  call MPI_Init_thread(MPI_THREAD_FUNNELED, level, error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  began = MPI_Wtime()
  do while (.not. done)
    !$omp parallel num_threads(2)
    if (omp_get_thread_num() == 1) call sweep(3000000 * (1 + 2 * rank))
    !$omp end parallel
    done = MPI_Wtime() - began > 3
    call MPI_Allreduce(MPI_IN_PLACE, done, 1, MPI_LOGICAL, MPI_LOR, MPI_COMM_WORLD, error)
  end do
  call MPI_Finalize(error)
end program
