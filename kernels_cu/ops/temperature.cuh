// A temperature that is a host float, or if it follows a schedule in a compiled graph, an array.
#pragma once
#include "common/math.cuh"

namespace cupyops {

// One on the device has not been checked. One that underflows C becomes its least normal number.
template <class C>
__device__ C temperature_of(C host, const C* device) {
  if (device && !(0 < *device && *device <= kLargest<C>)) return not_a_number<C>();
  return maximum(device ? *device : host, 4 / kLargest<C>);
}

}  // namespace cupyops
