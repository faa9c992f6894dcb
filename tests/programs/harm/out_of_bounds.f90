! With -fcheck=bounds, this stops inside a parallel region and prints a backtrace.
program out_of_bounds
  integer :: values(4), i
  !$omp parallel do num_threads(1)
  do i = 1, 5 + command_argument_count()
    values(i) = i
  end do
  print *, values
end program
