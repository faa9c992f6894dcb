#include "double.h"

extern "C" {
void cali_begin_region(const char *name);
void cali_end_region(const char *name);
void cali_begin_phase(const char *name);
void cali_end_phase(const char *name);
void cali_begin_comm_region(const char *name);
void cali_end_comm_region(const char *name);
void cali_begin_string(uint64_t attribute, const char *value);
void cali_begin_int(uint64_t attribute, int value);
void cali_end(uint64_t attribute);
}

namespace cali {
struct Function {
	Function(const char *name);
	~Function();
};

struct ScopeAnnotation {
	ScopeAnnotation(const char *name);
	~ScopeAnnotation();
};

struct Loop {
	int level;
	Loop(const char *name);
	~Loop();
	void end();
};

struct Variant {};

struct Annotation {
	Annotation &begin();
	Annotation &begin(const Variant &value);
	void end();
};
}
