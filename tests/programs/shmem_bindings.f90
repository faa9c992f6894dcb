! On two PEs: the calls of shmem_bindings.c.
program bindings
  implicit none
  include 'shmem.fh'
  integer(8), save :: target(64), source(64), sync(SHMEM_BCAST_SYNC_SIZE) = SHMEM_SYNC_VALUE
  integer :: other, i
  integer, external :: shmem_my_pe

  call shmem_init()
  other = 1 - shmem_my_pe()
  call shmem_barrier_all()
  do i = 1, 10
    call shmem_putmem(target, source, 100, other)
  end do
  call shmem_put64(target, source, 7, other)
  call shmem_iput32(target, source, 2, 3, 5, other)
  call shmem_quiet()
  call shmem_getmem(target, source, 33, other)
  call shmem_double_get(target, source, 4, other)
  call shmem_barrier_all()
  call shmem_broadcast64(target, source, 6, 0, 0, 0, 2, sync)
  call shmem_finalize()
end program
