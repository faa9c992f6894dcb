/* A double of Score-P. Its filter leaves out the regions that start with "x_". No interface calls another. */
#include "scorep.h"

#define FILTERED ((void *)-1)

APART static void init(void **handle, const char *name, void *unset)
{
	if (*handle == unset)
		*handle = strncmp(name, "x_", 2) ? malloc(1) : FILTERED;
}

APART SCOREP_User_RegionClass::SCOREP_User_RegionClass(void **kept, const char *name, uint32_t, const char **, uint32_t *,
						       const char *, uint32_t)
{
	init(kept, name, NULL);
	handle = *kept;
}
APART SCOREP_User_RegionClass::~SCOREP_User_RegionClass() { WORK(); }

extern "C" {
APART void SCOREP_User_RegionInit(SCOREP_BEGINS) { init(handle, name, NULL); WORK(); }
APART void SCOREP_User_RegionBegin(SCOREP_BEGINS) { init(handle, name, NULL); WORK(); }
APART void SCOREP_User_RewindRegionBegin(SCOREP_BEGINS) { init(handle, name, NULL); WORK(); }
APART void SCOREP_User_RegionEnter(void *) { WORK(); }
APART void SCOREP_User_RegionEnd(void *) { WORK(); }
APART void SCOREP_User_RewindRegionEnd(void *, bool) { WORK(); }
APART void SCOREP_User_RegionByNameBegin(const char *, uint32_t, const char *, uint32_t) { WORK(); }
APART void SCOREP_User_RegionByNameEnd(const char *) { WORK(); }
APART void SCOREP_User_DisableRecording(void) { WORK(); }
APART void SCOREP_User_EnableRecording(void) { WORK(); }

/* Only older releases have these two. */
APART void SCOREP_User_OaPhaseBegin(SCOREP_BEGINS) { SCOREP_User_RegionBegin(handle, 0, 0, name, type, "", 0); WORK(); }
APART void SCOREP_User_OaPhaseEnd(void *handle) { SCOREP_User_RegionEnd(handle); WORK(); }

/* In Fortran a handle that is not yet set is -1, as is a filtered one. */
APART void scorep_f_init_(void **handle, char *name, int *, char *, int *, size_t, size_t) { init(handle, name, FILTERED); WORK(); }
APART void scorep_f_begin_(void **handle, char *name, int *, char *, int *, size_t, size_t) { init(handle, name, FILTERED); WORK(); }
APART void scorep_f_regionenter_(void **) { WORK(); }
APART void scorep_f_regionend_(void **) { WORK(); }
APART void scorep_f_regionbynamebegin_(char *, int *, char *, int *, size_t, size_t) { WORK(); }
APART void scorep_f_regionbynameend_(char *, size_t) { WORK(); }
APART void scorep_f_disablerecording_(void) { WORK(); }
APART void scorep_f_enablerecording_(void) { WORK(); }
}
