// Chooses this build's integer dot products. Their sums are exact, so every set gives the same ones.
#pragma once

#if defined(__AVX512VNNI__)
#include "sets/avx512_vnni.h"
#elif defined(__AVX512BW__)
#include "sets/avx512.h"
#elif defined(__AVXVNNI__)
#include "sets/avx_vnni.h"
#elif defined(__AVX2__)
#include "sets/avx2.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "sets/neon_dotprod.h"
#else
#include "sets/portable.h"
#endif
