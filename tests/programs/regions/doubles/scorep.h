#include "double.h"

#define SCOREP_BEGINS void **handle, const char **, uint32_t *, const char *name, uint32_t type, const char *, uint32_t

extern "C" {
void SCOREP_User_RegionInit(SCOREP_BEGINS);
void SCOREP_User_RegionBegin(SCOREP_BEGINS);
void SCOREP_User_RewindRegionBegin(SCOREP_BEGINS);
void SCOREP_User_OaPhaseBegin(SCOREP_BEGINS);
void SCOREP_User_RegionEnter(void *handle);
void SCOREP_User_RegionEnd(void *handle);
void SCOREP_User_RewindRegionEnd(void *handle, bool rewind);
void SCOREP_User_OaPhaseEnd(void *handle);
void SCOREP_User_RegionByNameBegin(const char *name, uint32_t type, const char *file, uint32_t line);
void SCOREP_User_RegionByNameEnd(const char *name);
void SCOREP_User_DisableRecording(void);
void SCOREP_User_EnableRecording(void);
}

class SCOREP_User_RegionClass {
	void *handle;

public:
	SCOREP_User_RegionClass(void **handle, const char *name, uint32_t type, const char **, uint32_t *, const char *, uint32_t);
	~SCOREP_User_RegionClass();
};
