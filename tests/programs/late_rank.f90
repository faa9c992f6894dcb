! Rank 1 spends three times as long in `sweep`, a module's procedure, which an OpenMP worker runs.
! Work is counted in the thread's CPU time, as in causes.c.
module work
  use iso_c_binding
  implicit none
  double precision, volatile :: sink = 0
  interface
    subroutine clock_gettime(clock, now) bind(c)
      import
      integer(c_int), value :: clock
      integer(c_long) :: now(2)
    end subroutine
  end interface
contains
  double precision function cpu_ms()
    integer(c_int), parameter :: thread_clock = 3
    integer(c_long) :: now(2)
    call clock_gettime(thread_clock, now)
    cpu_ms = now(1) * 1d3 + now(2) / 1d6
  end function

  subroutine sweep(ms)
    integer, intent(in) :: ms
    integer :: i
    double precision :: until
    until = cpu_ms() + ms
    do while (cpu_ms() < until)
      do i = 1, 100000; sink = sink * 1.0000001d0 + 1; end do ! @sweep
    end do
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
    if (omp_get_thread_num() == 1) call sweep(10 * (1 + 2 * rank))
    !$omp end parallel
    done = MPI_Wtime() - began > 3
    call MPI_Allreduce(MPI_IN_PLACE, done, 1, MPI_LOGICAL, MPI_LOR, MPI_COMM_WORLD, error)
  end do
  call MPI_Finalize(error)
end program
