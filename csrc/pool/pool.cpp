// The two callbacks of a torch.cuda.MemPool, through which PyTorch's allocator takes over a range that is already
// reserved, and later frees it. The allocator calls them under its lock, where waiting for the GIL could deadlock.
#include <Python.h>
#include <dlfcn.h>

#include <mutex>
#include <unordered_map>
#include <utility>

namespace {

using Address = unsigned long long;

thread_local std::pair<Address, size_t> offered;
std::mutex mutex;
// Whether each range has ordinary memory, and is no reservation. The allocator may outlive this library's statics.
auto& lent = *new std::unordered_map<Address, bool>;

template <typename... Arguments>
void driver(const char* name, Arguments... arguments) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

void* allocate(size_t size, int, void*) {
  const auto [address, nbytes] = std::exchange(offered, {});
  return size == nbytes ? reinterpret_cast<void*>(address) : nullptr;
}

// Like cudaFree, it first waits for the kernels that may still use the memory.
void release(void* pointer, size_t size, int device, void*) {
  const auto address = reinterpret_cast<Address>(pointer);
  std::unique_lock<std::mutex> lock(mutex);
  const auto entry = lent.extract(address);
  lock.unlock();
  if (entry.empty()) return;
  void* context = nullptr;
  driver("cuDevicePrimaryCtxRetain", &context, device);
  driver("cuCtxPushCurrent_v2", context);
  driver("cuCtxSynchronize");
  if (entry.mapped()) {
    driver("cuMemFree_v2", address);
  } else {
    driver("cuMemUnmap", address, size);
    driver("cuMemAddressFree", address, size);
  }
  driver("cuCtxPopCurrent_v2", &context);
  driver("cuDevicePrimaryCtxRelease_v2", device);
}

PyObject* callbacks(PyObject*, PyObject*) {
  return Py_BuildValue("KK", reinterpret_cast<Address>(&allocate), reinterpret_cast<Address>(&release));
}

// The range that this thread's next new segment gets.
PyObject* offer(PyObject*, PyObject* args) {
  Address address, nbytes;
  if (!PyArg_ParseTuple(args, "KK", &address, &nbytes)) return nullptr;
  offered = {address, nbytes};
  Py_RETURN_NONE;
}

// From now on the range goes back to the driver when the allocator drops its segment.
PyObject* lend(PyObject*, PyObject* args) {
  Address address;
  int is_ordinary;
  if (!PyArg_ParseTuple(args, "Kp", &address, &is_ordinary)) return nullptr;
  std::lock_guard<std::mutex> lock(mutex);
  lent[address] = is_ordinary;
  Py_RETURN_NONE;
}

PyObject* take_back(PyObject*, PyObject* address) {
  std::lock_guard<std::mutex> lock(mutex);
  lent.erase(PyLong_AsUnsignedLongLong(address));
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {{"callbacks", callbacks, METH_NOARGS, nullptr},
                         {"offer", offer, METH_VARARGS, nullptr},
                         {"lend", lend, METH_VARARGS, nullptr},
                         {"take_back", take_back, METH_O, nullptr},
                         {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_pool", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__pool() { return PyModule_Create(&definition); }
