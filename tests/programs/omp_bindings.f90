! Two threads take a lock five times each.
program bindings
  use omp_lib
  implicit none
  integer(omp_lock_kind) :: lock
  integer :: i

  call omp_set_num_threads(2)
  call omp_init_lock(lock)
  !$omp parallel private(i)
  do i = 1, 5
    call omp_set_lock(lock)
    call omp_unset_lock(lock)
  end do
  !$omp end parallel
end program
