/* Markers that do not say which region they mean, and markers that cannot be read. The first argument picks a case. */
#include <stdio.h>
#include <sys/mman.h>

#include "doubles/caliper.h"
#include "doubles/others.h"
#include "doubles/scorep.h"

extern "C" void GOMP_barrier(void);

#define SCOREP(function, handle) SCOREP_User_##function(&handle, 0, 0, #handle, 0, __FILE__, __LINE__)

static void *x_solve, *x_halo, *kept;

APART static void repeat(int times, void (*pass)(void))
{
	while (times--)
		pass();
}

static void filtered_begins(void)
{
	SCOREP(RegionBegin, x_solve);
	SCOREP(RegionBegin, kept);
	SCOREP(RegionBegin, x_halo);
	GOMP_barrier();
	SCOREP_User_RegionEnd(x_halo);
	SCOREP_User_RegionEnd(kept);
	GOMP_barrier();
	SCOREP_User_RegionEnd(x_solve);
}

static void filtered_enters(void)
{
	SCOREP(RegionInit, x_solve);
	SCOREP(RegionInit, x_halo);
	SCOREP(RegionInit, kept);
	SCOREP_User_RegionEnter(kept);
	repeat(30, [] { SCOREP_User_RegionEnter(x_solve); GOMP_barrier(); SCOREP_User_RegionEnd(x_solve); }); /* @scorep_solve */
	repeat(10, [] { SCOREP_User_RegionEnter(x_halo); GOMP_barrier(); SCOREP_User_RegionEnd(x_halo); }); /* @scorep_halo */
	SCOREP_User_RegionEnd(kept);
}

static void geopm(uint64_t before)
{
	static uint64_t solve = before, halo = before;

	for (int i = 0; i < 2; i++) {
		geopm_prof_region("solve", 0, &solve);
		geopm_prof_region("halo", 0, &halo);
	}
	repeat(30, [] { geopm_prof_enter(solve); GOMP_barrier(); geopm_prof_exit(solve); }); /* @geopm_solve */
	repeat(10, [] { geopm_prof_enter(halo); GOMP_barrier(); geopm_prof_exit(halo); }); /* @geopm_halo */
}

static void unread(void)
{
	cali::Annotation annotation;

	annotation.begin();
	cali_begin_region("solve");
	Extrae_nevent(0, NULL, NULL);
	cali_end_region("solve");
	annotation.end();
}

/* As in a large Fortran program, whose constants lie on a page that nothing has touched. */
static void untouched_constant(void)
{
	unsigned type = 1000;
	unsigned long long one = 1, zero = 0;

	extrae_event_(&type, &one);
	extrae_event_(&type, (unsigned long long *)mmap(NULL, 8, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
	extrae_event_(&type, &zero);
}

APART static void recurse(int depth)
{
	cali::Function function(depth % 2 ? "odd" : "even");

	if (depth)
		recurse(depth - 1);
	GOMP_barrier();
}

int main(int, char **argv)
{
	if (!strcmp(argv[1], "filtered-begins"))
		repeat(3, filtered_begins);
	if (!strcmp(argv[1], "filtered-enters"))
		filtered_enters();
	if (!strcmp(argv[1], "geopm"))
		geopm(atoi(argv[2]));
	if (!strcmp(argv[1], "unread"))
		repeat(3, unread);
	if (!strcmp(argv[1], "untouched"))
		untouched_constant();
	if (!strcmp(argv[1], "recursion"))
		recurse(39);
}
