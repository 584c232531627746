// The CUDA calls that CuPy makes for every operation. They have the signatures of CuPy's own wrappers
// and enter Python only during a stream capture, so that a measurement of host time sees CuPy and not the
// simulator.
#include "machine.h"

// From Python's stable ABI, declared here so that building needs no Python headers.
typedef struct PyObject PyObject;
PyObject* Py_BuildValue(const char* format, ...);
PyObject* PyErr_Format(PyObject* type, const char* format, ...);
PyObject* PyObject_CallFunction(PyObject* callable, const char* format, ...);
PyObject* PyObject_CallMethod(PyObject* object, const char* name, const char* format, ...);
int PyObject_IsTrue(PyObject* object);
void Py_DecRef(PyObject* object);

enum { CUDA_ERROR_INVALID_VALUE = 1, CUDA_ERROR_MEMORY_ALLOCATION = 2 };

State state;
static PyObject *kernel_fault, *check_status;
static _Thread_local int current_device;

EXPORT void set_error_types(PyObject* fault_type, PyObject* status_checker) {
  kernel_fault = fault_type;
  check_status = status_checker;
}

EXPORT void set_device(int device) { current_device = device; }

static PyObject* capture_hooks;  // capture.py, while any stream is being captured

EXPORT void set_capture_hooks(PyObject* hooks) { capture_hooks = hooks; }

// A hook's answer as 0 or 1, or -1 if it raised.
static int truth_of(PyObject* answer) {
  int truth = answer ? PyObject_IsTrue(answer) : -1;
  Py_DecRef(answer);
  return truth;
}

#define ASK_CAPTURE(...) (capture_hooks ? truth_of(PyObject_CallMethod(capture_hooks, __VA_ARGS__)) : 0)

static Record* records;  // a queue that Python drains
static size_t records_logged, records_taken, records_capacity;

EXPORT void log_record(const Record* record) {
  if (!state.tracing) return;
  if (records_logged == records_capacity)
    records = realloc(records, (records_capacity = 2 * records_capacity + 256) * sizeof *record);
  records[records_logged++] = *record;
}

EXPORT bool take_record(Record* record) {
  if (records_taken == records_logged) {
    records_taken = records_logged = 0;
    return false;
  }
  *record = records[records_taken++];
  return true;
}

EXPORT u64 take_peak_bytes(void) {
  u64 peak = state.peak_bytes;
  state.peak_bytes = state.bytes_in_use;
  return peak;
}

EXPORT int cuda_getDevice(void) { return current_device; }

EXPORT int cuda_streamIsCapturing(intptr_t stream) { return ASK_CAPTURE("is_capturing", "n", stream) > 0; }

EXPORT PyObject* cuda__ensure_context(void) { return Py_BuildValue(""); }

EXPORT intptr_t cuda_malloc(size_t size) {
  if (ASK_CAPTURE("check_unsafe", "s", "cudaMalloc") < 0) return 0;
  u64 address = size ? allocate(size, current_device) : 0;
  if (size && !address) PyObject_CallFunction(check_status, "i", CUDA_ERROR_MEMORY_ALLOCATION);
  return address;
}

EXPORT PyObject* cuda_free(intptr_t address) {
  if (ASK_CAPTURE("check_unsafe", "s", "cudaFree") < 0) return NULL;
  if (!address || release(address)) return Py_BuildValue("");
  return PyObject_CallFunction(check_status, "i", CUDA_ERROR_INVALID_VALUE);
}

#define REFUSE(format, ...)                                                                           \
  PyErr_Format(kernel_fault, "a card would refuse this launch: " format "\n  kernel %s", __VA_ARGS__, \
               kernel->name)

EXPORT PyObject* cuda_launchKernel(const Kernel* kernel, u32 gx, u32 gy, u32 gz, u32 bx, u32 by, u32 bz,
                                   u32 dynamic_shared_bytes, intptr_t stream, void** arguments) {
  const u32* required = kernel->required_block;
  if (!gx || !gy || !gz || gx > INT32_MAX || gy > 65535 || gz > 65535)
    return REFUSE("grid (%u, %u, %u) is empty or beyond (2147483647, 65535, 65535)", gx, gy, gz);
  if (!bx || !by || !bz || bz > 64 || (u64)bx * by > MAX_THREADS || bx * by * bz > MAX_THREADS)
    return REFUSE("block (%u, %u, %u) is empty, over 1024 threads or over 64 deep", bx, by, bz);
  if (bx * by * bz > kernel->max_threads)
    return REFUSE("%u threads exceed its __launch_bounds__ of %u", bx * by * bz, kernel->max_threads);
  if (required[0] && (bx != required[0] || by != required[1] || bz != required[2]))
    return REFUSE("it requires a block of (%u, %u, %u)", required[0], required[1], required[2]);
  if (kernel->parameter_bytes > MAX_PARAMETER_BYTES)
    return REFUSE("%u bytes of arguments exceed 4096", kernel->parameter_bytes);
  if (dynamic_shared_bytes > kernel->dynamic_shared_limit)
    return REFUSE("%u bytes of dynamic shared memory exceed its max_dynamic_shared_size_bytes of %u",
                  dynamic_shared_bytes, kernel->dynamic_shared_limit);
  if (kernel->device != (u32)current_device)
    return REFUSE("it was loaded on device %u, and device %d is current", kernel->device, current_device);

  int captured = ASK_CAPTURE("captures_kernel", "nn(IIIIIII)n", stream, (intptr_t)kernel, gx, gy, gz, bx, by,
                             bz, dynamic_shared_bytes, (intptr_t)arguments);
  if (captured) return captured < 0 ? NULL : Py_BuildValue("");

  launch.kernel = kernel;
  launch.dynamic_shared_bytes = dynamic_shared_bytes;
  launch.record =
      (Record){kernel->name_index, {gx, gy, gz}, {bx, by, bz},
               current_device,     stream,       kernel->static_shared_bytes + dynamic_shared_bytes};
  if (!state.skipping) {
    for (u32 i = 0; i < kernel->parameter_count; i++)
      memcpy(launch.parameters + kernel->parameters[i].start, arguments[i], kernel->parameters[i].size);
    const char* message = run_grid();
    if (message) return PyErr_Format(kernel_fault, "%s", message);
  }
  log_record(&launch.record);
  return Py_BuildValue("");
}
