/*
 * Marks the same program for the tool that its first argument names: 5 steps, each with 2 solves of 3 barriers.
 * With a second argument it waits for a line after it has registered its names. Then it makes 7 barriers, paused.
 */
#include <stdio.h>
#include <functional>
#include <map>
#include <string>

#include "doubles/caliper.h"
#include "doubles/others.h"
#include "doubles/scorep.h"
#include "doubles/tau.h"

extern "C" void GOMP_barrier(void);

typedef std::function<void()> Marker;
struct Tool {
	Marker setup, begin_step, end_step, begin_solve, end_solve, pause, resume;
};

static void *step, *solve;
static uint64_t solve_id;
static unsigned iteration;
static SCOREP_User_RegionClass *scorep_objects[2];
static cali::Function *function;
static cali::ScopeAnnotation *scope;
static cali::Loop *loop;

static void define_events(unsigned type, const char *name, std::initializer_list<const char *> labels)
{
	unsigned count = labels.size();
	unsigned long long values[] = {0, 1, 2};

	Extrae_define_event_type(&type, name, &count, values, const_cast<const char **>(labels.begin()));
}

#define DO(...) [] { __VA_ARGS__; }
#define NOTHING [] {}
#define SCOREP(function, handle, type) SCOREP_User_##function(&handle, 0, 0, #handle, type, __FILE__, __LINE__)

static std::map<std::string, Tool> tools = {
	{"scorep", {NOTHING, DO(SCOREP(OaPhaseBegin, step, 0)), DO(SCOREP_User_OaPhaseEnd(step)), DO(SCOREP(RegionBegin, solve, 0)),
		    DO(SCOREP_User_RegionEnd(solve)), SCOREP_User_DisableRecording, SCOREP_User_EnableRecording}},
	{"scorep-by-name", {DO(SCOREP(RegionInit, solve, 0)), DO(SCOREP_User_RegionByNameBegin("step", 8, "", 0)),
			    DO(SCOREP_User_RegionByNameEnd("step")), DO(SCOREP_User_RegionEnter(solve)), DO(SCOREP_User_RegionEnd(solve))}},
	{"scorep-class", {NOTHING, DO(scorep_objects[0] = new SCOREP_User_RegionClass(&step, "step", 8, 0, 0, "", 0)),
			  DO(delete scorep_objects[0]), DO(scorep_objects[1] = new SCOREP_User_RegionClass(&solve, "solve", 0, 0, 0, "", 0)),
			  DO(delete scorep_objects[1])}},
	{"scorep-rewind", {NOTHING, DO(SCOREP(RegionBegin, step, 8)), DO(SCOREP_User_RegionEnd(step)),
			   DO(SCOREP(RewindRegionBegin, solve, 0)), DO(SCOREP_User_RewindRegionEnd(solve, false))}},
	{"tau", {NOTHING, DO(Tau_static_phase_start("step")), DO(Tau_static_phase_stop("step")), DO(Tau_start("solve")),
		 DO(Tau_stop("solve")), Tau_disable_all_groups, Tau_enable_all_groups}},
	{"tau-timers", {DO(step = Tau_get_profiler("step", "", 0, ""); Tau_profile_c_timer(&solve, "solve", "", 0, "")),
			DO(Tau_start_timer(step, 1, 0)), DO(Tau_stop_timer(step, 0)), DO(Tau_lite_start_timer(solve, 0)),
			DO(Tau_lite_stop_timer(solve))}},
	{"tau-c++", {DO(tauCreateFI(&solve, "solve", "", 0, "")), DO(Tau_dynamic_start("step", 1)), DO(Tau_dynamic_stop("step", 1)),
		     DO(Tau_lite_start_timer(solve, 0)), Tau_stop_current_timer}},
	{"tau-strings", {DO(tauCreateFI(&solve, std::string("solve"), "", 0, ""); step = Tau_get_function_info("step", "", 0, "")),
			 DO(Tau_start_timer(step, 0, 0)), DO(Tau_stop_timer(step, 0)), DO(Tau_lite_start_timer(solve, 0)),
			 DO(Tau_lite_stop_timer(solve))}},
	{"tau-tasks", {DO(Tau_profile_c_timer(&solve, "", "", 0, ""); Tau_profile_set_name(solve, "solve")),
		       DO(Tau_pure_start_task("step", 0)), DO(Tau_pure_stop_task("step", 0); if (++iteration == 5) Tau_stop_top_level_timer_if_necessary()),
		       DO(Tau_lite_start_timer(solve, 0)), DO(Tau_lite_stop_timer(solve))}},
	{"tau-initialised", {Tau_init_initializeTAU, DO(Tau_start("step"); if (!iteration++) Tau_create_top_level_timer_if_necessary_task(1)),
			     DO(Tau_stop("step")), DO(Tau_start("solve")), DO(Tau_stop("solve"))}},
	{"geopm", {DO(geopm_prof_region("solve", 0, &solve_id)), geopm_prof_epoch, NOTHING, DO(geopm_prof_enter(solve_id)),
		   DO(geopm_prof_exit(solve_id))}},
	{"extrae", {DO(define_events(1000, "step", {"End", "Begin"}); define_events(2000, "part", {"End", "assemble", "solve"})),
		    DO(Extrae_event(1000, ++iteration)), DO(if (iteration == 5) Extrae_event(1000, 0)), DO(Extrae_event(2000, 2)),
		    DO(Extrae_event(2000, 0)), Extrae_shutdown, Extrae_restart}},
	{"meric", {NOTHING, DO(iteration++ ? (void)MERIC_MeasureStopStart("step", "step") : MERIC_MeasureStart("step")),
		   DO(if (iteration == 5) MERIC_MeasureStop("step")), DO(MERIC_MeasureStart("solve")), DO(MERIC_MeasureStop("solve")),
		   MERIC_IgnoreStart, MERIC_IgnoreStop}},
	{"timeprof", {NOTHING, DO(TIMEPROF_regionStart("step")), DO(TIMEPROF_regionStop("step")), DO(TIMEPROF_regionStart("solve")),
		      DO(TIMEPROF_regionStop("solve"))}},
	{"caliper", {NOTHING, DO(cali_begin_region("step")), DO(cali_end_region("step")), DO(cali_begin_region("solve")),
		     DO(cali_end_region("solve"))}},
	{"caliper-phases", {NOTHING, DO(cali_begin_phase("step")), DO(cali_end_phase("step")), DO(cali_begin_comm_region("solve")),
			    DO(cali_end_comm_region("solve"))}},
	{"caliper-classes", {NOTHING, DO(function = new cali::Function("step")), DO(delete function),
			     DO(scope = new cali::ScopeAnnotation("solve")), DO(delete scope)}},
	{"caliper-loops", {NOTHING, DO(cali_begin_string(20, "step"); cali_begin_int(21, 0)), DO(cali_end(21); cali_end(20)),
			   DO(loop = new cali::Loop("solve")), DO(if (iteration++ % 2) loop->end(); delete loop)}},
};

int main(int argc, char **argv)
{
	Tool tool = tools.at(argv[1]);

	tool.setup();
	if (argc > 2) {
		printf("%p\n", solve ? solve : (void *)solve_id);
		fflush(stdout);
		getchar();
	}
	for (int i = 0; i < 5; i++) {
		tool.begin_step();
		for (int j = 0; j < 2; j++) {
			tool.begin_solve();
			for (int k = 0; k < 3; k++)
				GOMP_barrier();
			tool.end_solve();
		}
		tool.end_step();
	}
	if (tool.pause) {
		tool.pause();
		for (int i = 0; i < 7; i++)
			GOMP_barrier();
		tool.resume();
	}
}
