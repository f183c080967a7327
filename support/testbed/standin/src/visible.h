#pragma once
#include "state.h"

enum { LISTED_TWICE = -1 };

/* Fill `visible` with the devices that the environment lets CUDA see; give their number. */
int find_visible(Device *visible[MAX_DEVICES]);
