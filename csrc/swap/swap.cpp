// UntypedStorage._swap_data_ptr_, for releases of PyTorch that lack it. It includes little, so it compiles in seconds.
#include <Python.h>
#include <c10/core/StorageImpl.h>

#include <utility>

#if __has_include(<torch/headeronly/version.h>)
#include <torch/headeronly/version.h>
#else
#include <torch/version.h>
#endif

namespace {

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 6
// PyTorch can make every access to a storage raise, and has no way back. An explicit instantiation may name a
// private member.
bool& raises(c10::StorageImpl& storage);

template <bool c10::StorageImpl::*member>
struct Access {
  friend bool& raises(c10::StorageImpl& storage) { return storage.*member; }
};
template struct Access<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

void swap_whether_they_raise(c10::StorageImpl& first, c10::StorageImpl& second) {
  std::swap(raises(first), raises(second));
}
#else
void swap_whether_they_raise(c10::StorageImpl&, c10::StorageImpl&) {}
#endif

// It takes the `_cdata` of two storages of one size, on one device.
PyObject* swap_data(PyObject*, PyObject* args) {
  unsigned long long addresses[2];
  if (!PyArg_ParseTuple(args, "KK", &addresses[0], &addresses[1])) return nullptr;
  auto& first = *reinterpret_cast<c10::StorageImpl*>(addresses[0]);
  auto& second = *reinterpret_cast<c10::StorageImpl*>(addresses[1]);

  swap_whether_they_raise(first, second);
  c10::DataPtr data = std::move(first._mutable_data_ptr_no_checks());
  first.set_data_ptr_noswap(std::move(second._mutable_data_ptr_no_checks()));
  second.set_data_ptr_noswap(std::move(data));

  c10::Allocator* allocator = first.allocator();
  const bool is_resizable = first.resizable();
  first.set_allocator(second.allocator());
  first.set_resizable(second.resizable());
  second.set_allocator(allocator);
  second.set_resizable(is_resizable);
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {{"swap_data", swap_data, METH_VARARGS, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_swap", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__swap() { return PyModule_Create(&definition); }
