! As tools.cc, through the calls that the tools' Fortran macros make. No NUL ends these names.
program tools
   implicit none
   interface
      subroutine barrier() bind(c, name="GOMP_barrier")
      end subroutine
   end interface
   character(len=20) :: tool
   character(len=12) :: padded = "step"
   integer(8), save :: step = -1, solve = -1, timer = 0
   integer :: i, j, k

   call get_command_argument(1, tool)
   if (tool == "scorep-by-name") call scorep_f_init(solve, "solve", 0, "", 0)
   if (tool == "tau") call tau_profile_timer(timer, "solve")
   if (tool == "extrae") call extrae_define_event_type(1000, "step" // char(0), 0, 0_8, 0_8)
   if (tool == "extrae") call extrae_define_event_type(2000, "solve" // char(0), 0, 0_8, 0_8)
   do i = 1, 5
      if (tool == "scorep") call scorep_f_begin(step, "step", 8, "", 0)
      if (tool == "scorep-by-name") call scorep_f_regionbynamebegin(padded, 8, "", 0)
      if (tool == "tau") call tau_static_phase_start("step")
      if (tool == "extrae") call extrae_event(1000, int(i, 8))
      do j = 1, 2
         if (tool == "scorep") call scorep_f_begin(solve, "solve", 0, "", 0)
         if (tool == "scorep-by-name") call scorep_f_regionenter(solve)
         if (tool == "tau") call tau_profile_start(timer)
         if (tool == "extrae") call extrae_event(2000, 2_8**32)
         do k = 1, 3
            call barrier()
         end do
         if (tool(1:6) == "scorep") call scorep_f_regionend(solve)
         if (tool == "tau") call tau_profile_stop(timer)
         if (tool == "extrae") call extrae_event(2000, 0_8)
      end do
      if (tool == "scorep") call scorep_f_regionend(step)
      if (tool == "scorep-by-name") call scorep_f_regionbynameend(padded)
      if (tool == "tau") call tau_static_phase_stop("step")
      if (tool == "extrae") call extrae_event(1000, 0_8)
   end do
   if (tool == "scorep") call scorep_f_disablerecording()
   if (tool == "extrae") call extrae_shutdown()
   call barrier()
   if (tool == "scorep") call scorep_f_enablerecording()
   if (tool == "extrae") call extrae_restart()
end program
