/* stoker.kernels._native: checks each argument, releases the GIL and calls a kernel. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "jpeg.h"

#define LONGEST_SIDE (1 << 20)

static const Version *versions[2];

static PyObject *refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return NULL;
}

/* The converters below are for "O&". Those that hold a buffer are called again to release it if
 * a later argument is refused. */

static int as_version(PyObject *name, const Version **version) {
    for (int at = 0; at < 2 && versions[at] && PyUnicode_Check(name); at++)
        if (!PyUnicode_CompareWithASCIIString(name, (*version = versions[at])->name)) return 1;
    return refuse("this processor has no such version") != NULL;
}

static int as_buffer(PyObject *object, Py_buffer *view, int flags, int (*fits)(const Py_buffer *)) {
    if (object && PyObject_GetBuffer(object, view, flags)) return 0;
    if (object && fits(view)) return Py_CLEANUP_SUPPORTED;
    PyBuffer_Release(view);
    return object && refuse("an array has the wrong shape, layout or item size");
}

static int is_side(Py_ssize_t length) { return length > 0 && length <= LONGEST_SIDE; }

static int is_rows(const Py_buffer *view) {
    return view->ndim == 3 && view->itemsize == 1 && is_side(view->shape[0]) &&
           is_side(view->shape[1]) && (view->strides[2] == 1 || view->shape[2] == 1) &&
           (view->strides[1] == view->shape[2] || view->shape[1] == 1);
}

static int is_pixels(const Py_buffer *view) { return is_rows(view) && view->shape[2] == 4; }

static int is_planes(const Py_buffer *view) { return view->ndim == 4; }

static int is_table(const Py_buffer *view) {
    Py_ssize_t size = view->itemsize;
    return view->ndim == 2 && view->shape[1] == 256 &&
           (size == 1 || size == 2 || size == 4 || size == 8);
}

#define CONVERTER(name, flags, fits) \
    static int name(PyObject *object, Py_buffer *view) { return as_buffer(object, view, flags, fits); }

CONVERTER(as_source, PyBUF_STRIDES, is_pixels)
CONVERTER(as_target, PyBUF_STRIDES | PyBUF_WRITABLE, is_pixels)
CONVERTER(as_source_rows, PyBUF_STRIDES, is_rows)
CONVERTER(as_target_rows, PyBUF_STRIDES | PyBUF_WRITABLE, is_rows)
CONVERTER(as_source_planes, PyBUF_STRIDES, is_planes)
CONVERTER(as_target_planes, PyBUF_STRIDES | PyBUF_WRITABLE, is_planes)
CONVERTER(as_table, PyBUF_C_CONTIGUOUS, is_table)

static Pixels pixels(const Py_buffer *view) {
    return (Pixels){view->buf, view->strides[0], (int)view->shape[1], (int)view->shape[0]};
}

static Planes planes(const Py_buffer *view) {
    Planes result = {.data = view->buf};
    for (int at = 0; at < 4; at++)
        result.shape[at] = view->shape[at], result.strides[at] = view->strides[at];
    return result;
}

/* None, or the error. */
static PyObject *finish(Py_buffer *source, Py_buffer *target, int outcome) {
    static const char *const errors[] = {
        [SOURCE_TOO_SMALL] = "the source is too small",
        [SIZES_DIFFER] = "the sizes differ",
        [OUT_OF_RANGE] = "an amount is out of range",
        [NO_SUCH_STEP] = "no such kernel, filter or part",
    };
    PyBuffer_Release(source);
    PyBuffer_Release(target);
    if (outcome == NO_MEMORY) return PyErr_NoMemory();
    return outcome ? refuse(errors[outcome]) : Py_NewRef(Py_None);
}

static int as_axis(PyObject *numbers, Axis *axis) {
    return PyArg_Parse(numbers, "(iiiiff)", &axis->before, &axis->after, &axis->source_start,
                       &axis->target_start, &axis->low, &axis->high);
}

static int is_part(int filter, Axis axis, int count) {
    int is_whole = axis.low == 0 && axis.high == (float)axis.before;
    return filter >= NEAREST && filter <= BICUBIC && (is_whole || filter != NEAREST) &&
           is_side(axis.before) && is_side(axis.after) && axis.low >= 0 && axis.low < axis.high &&
           axis.high <= (float)axis.before && axis.target_start >= 0 && count > 0 &&
           axis.target_start <= axis.after - count;
}

static int is_axis(int filter, Axis axis, int source, int target) {
    return is_part(filter, axis, target) && axis.source_start >= 0 &&
           axis.source_start <= axis.before - source;
}

static PyObject *py_window(PyObject *Py_UNUSED(module), PyObject *args) {
    Axis axis;
    int filter, count, first, end;
    if (!PyArg_ParseTuple(args, "iO&i", &filter, as_axis, &axis, &count)) return NULL;
    if (!is_part(filter, axis, count)) return refuse("no such filter or part");
    resize_window(filter, axis, count, &first, &end);
    return Py_BuildValue("ii", first, end);
}

static PyObject *py_resize(PyObject *Py_UNUSED(module), PyObject *args) {
    const Version *version;
    Py_buffer from, to;
    Axis x, y;
    int filter, vertical_first, outcome;
    if (!PyArg_ParseTuple(args, "O&O&O&iO&O&p", as_version, &version, as_source, &from, as_target,
                          &to, &filter, as_axis, &x, as_axis, &y, &vertical_first))
        return NULL;
    Pixels source = pixels(&from), target = pixels(&to);
    if (!is_axis(filter, x, source.width, target.width) ||
        !is_axis(filter, y, source.height, target.height))
        return finish(&from, &to, NO_SUCH_STEP);
    Py_BEGIN_ALLOW_THREADS
    outcome = resize(version, source, target, filter, x, y, vertical_first);
    Py_END_ALLOW_THREADS
    return finish(&from, &to, outcome);
}

static PyObject *py_apply(PyObject *Py_UNUSED(module), PyObject *args) {
    const Version *version;
    const char *name;
    Py_buffer from, to;
    PyObject *given;
    if (!PyArg_ParseTuple(args, "O&sO&O&O!", as_version, &version, &name, as_source, &from,
                          as_target, &to, &PyTuple_Type, &given))
        return NULL;
    double numbers[MAX_NUMBERS];
    Py_ssize_t count = PyTuple_Size(given);
    if (count > MAX_NUMBERS) return finish(&from, &to, NO_SUCH_STEP);
    for (int at = 0; at < count; at++) {
        numbers[at] = PyFloat_AsDouble(PyTuple_GetItem(given, at));
        if (PyErr_Occurred()) return finish(&from, &to, OUT_OF_RANGE);
    }
    int outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = apply_step(name, version, pixels(&from), pixels(&to), numbers, (int)count);
    Py_END_ALLOW_THREADS
    return finish(&from, &to, outcome);
}

static PyObject *py_luma_sum(PyObject *Py_UNUSED(module), PyObject *args) {
    const Version *version;
    Py_buffer from;
    unsigned long long sum = 0;
    if (!PyArg_ParseTuple(args, "O&O&", as_version, &version, as_source, &from)) return NULL;
    Pixels source = pixels(&from);
    Py_BEGIN_ALLOW_THREADS
    for (int y = 0; y < source.height; y++)
        sum += version->luma_sum(source.data + y * source.stride, source.width);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&from);
    return PyLong_FromUnsignedLongLong(sum);
}

static PyObject *py_lookup(PyObject *Py_UNUSED(module), PyObject *args) {
    const Version *version;
    Py_buffer from, table, to;
    if (!PyArg_ParseTuple(args, "O&O&O&O&", as_version, &version, as_source_planes, &from,
                          as_table, &table, as_target_planes, &to))
        return NULL;
    int fits = from.itemsize == 1 && to.itemsize == table.itemsize &&
               table.shape[0] == from.shape[1] && !memcmp(from.shape, to.shape, 4 * sizeof *to.shape);
    Py_BEGIN_ALLOW_THREADS
    if (fits && to.len) lookup(version, planes(&from), table.buf, (int)table.itemsize, planes(&to));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&table);
    return finish(&from, &to, fits ? DONE : SIZES_DIFFER);
}

static PyObject *py_rearrange(PyObject *Py_UNUSED(module), PyObject *args) {
    const Version *version;
    Py_buffer from, to;
    int outcome = SIZES_DIFFER;
    if (!PyArg_ParseTuple(args, "O&O&O&", as_version, &version, as_source_planes, &from,
                          as_target_planes, &to))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    if (from.itemsize == 1 && to.itemsize == 1 && !memcmp(from.shape, to.shape, 4 * sizeof *to.shape))
        outcome = rearrange(version, planes(&from), planes(&to));
    Py_END_ALLOW_THREADS
    return finish(&from, &to, outcome);
}

static PyObject *py_repack(PyObject *Py_UNUSED(module), PyObject *args) {
    const Version *version;
    Py_buffer from, to;
    if (!PyArg_ParseTuple(args, "O&O&O&", as_version, &version, as_source_rows, &from,
                          as_target_rows, &to))
        return NULL;
    Pixels source = pixels(&from), target = pixels(&to);
    int widens = to.shape[2] == 4;
    Py_ssize_t few = (widens ? from : to).shape[2];
    if (source.width != target.width || source.height != target.height || (few != 1 && few != 3) ||
        (!widens && from.shape[2] != 4))
        return finish(&from, &to, SIZES_DIFFER);
    Py_BEGIN_ALLOW_THREADS
    for (int y = 0; y < source.height; y++)
        repack_row(version, source.data + y * source.stride, (int)from.shape[2],
                   target.data + y * target.stride, (int)to.shape[2], source.width);
    Py_END_ALLOW_THREADS
    return finish(&from, &to, DONE);
}

#define LIBRARY "stoker.kernels.libjpeg"

static void free_library(PyObject *capsule) { PyMem_Free(PyCapsule_GetPointer(capsule, LIBRARY)); }

static int as_library(PyObject *capsule, const Library **library) {
    return (*library = PyCapsule_GetPointer(capsule, LIBRARY)) != NULL;
}

typedef struct {
    char *start;
    Py_ssize_t length;
} Bytes;

/* In place of the format "y#", which fails under Python 3.11 if 3.13 or later has built it. */
static int as_bytes(PyObject *object, Bytes *bytes) {
    return PyBytes_AsStringAndSize(object, &bytes->start, &bytes->length) == 0;
}

static PyObject *py_jpeg_library(PyObject *Py_UNUSED(module), PyObject *args) {
    Bytes addresses;
    Library made;
    if (!PyArg_ParseTuple(args, "O&ii", as_bytes, &addresses, &made.version, &made.size))
        return NULL;
    if (addresses.length != offsetof(Library, version) || made.size < 0 || made.size > DECODER_BYTES)
        return refuse("no such interface");
    memcpy(&made, addresses.start, addresses.length);
    Library *kept = PyMem_Malloc(sizeof made);
    if (!kept) return PyErr_NoMemory();
    *kept = made;
    PyObject *capsule = PyCapsule_New(kept, LIBRARY, free_library);
    if (!capsule) PyMem_Free(kept);
    return capsule;
}

static PyObject *py_jpeg_is_sound(PyObject *Py_UNUSED(module), PyObject *args) {
    const Library *library;
    Bytes file;
    int width, height, is_sound;
    if (!PyArg_ParseTuple(args, "O&O&ii", as_library, &library, as_bytes, &file, &width, &height))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    is_sound = jpeg_is_sound(library, (const uint8_t *)file.start, file.length, width, height);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(is_sound);
}

static PyObject *py_jpeg_decode(PyObject *Py_UNUSED(module), PyObject *args) {
    const Library *library;
    Bytes file;
    Py_buffer to;
    int left, top, width, column = -1;
    if (!PyArg_ParseTuple(args, "O&O&iiiO&", as_library, &library, as_bytes, &file, &left, &top,
                          &width, as_target, &to))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    if (left >= 0 && left < LONGEST_SIDE && top >= 0 && top < LONGEST_SIDE && is_side(width))
        column = jpeg_decode(library, (const uint8_t *)file.start, file.length, left, top, width,
                             pixels(&to));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&to);
    return PyLong_FromLong(column);
}

static PyObject *py_png_unfilter(PyObject *Py_UNUSED(module), PyObject *args) {
    Bytes rows;
    Py_buffer to;
    int is_sound;
    if (!PyArg_ParseTuple(args, "O&O&", as_bytes, &rows, as_target_rows, &to)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    is_sound = to.shape[2] == 1 && rows.length == (long long)to.shape[0] * (1 + to.shape[1]) &&
               png_unfilter((const uint8_t *)rows.start, pixels(&to));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&to);
    return PyBool_FromLong(is_sound);
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}

static PyMethodDef methods[] = {
    METHOD(window),       METHOD(resize),        METHOD(apply),
    METHOD(luma_sum),     METHOD(lookup),        METHOD(repack),
    METHOD(jpeg_library), METHOD(jpeg_is_sound), METHOD(jpeg_decode),
    METHOD(png_unfilter), METHOD(rearrange),     {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "stoker.kernels._native", .m_size = -1, .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void) {
    const uint16_t one = 1;
    if (!*(const uint8_t *)&one) {
        PyErr_SetString(PyExc_ImportError, "the kernels are for little-endian processors");
        return NULL;
    }
    versions[0] = &PORTABLE, versions[1] = vector_version();
    PyObject *module = PyModule_Create(&definition);
#ifdef Py_GIL_DISABLED
    /* Nothing static is written after this point, and every argument is an immutable object or a
     * buffer that is held for the call. The kernels run without the GIL in any build. */
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED)) Py_CLEAR(module);
#endif
    PyObject *names = versions[1] ? Py_BuildValue("(ss)", versions[0]->name, versions[1]->name)
                                  : Py_BuildValue("(s)", versions[0]->name);
    if (!module || PyModule_AddObjectRef(module, "VERSIONS", names) ||
        PyModule_AddIntMacro(module, SPARE_COLUMNS) || PyModule_AddIntMacro(module, MAX_BLUR) ||
        PyModule_AddIntMacro(module, LONGEST_SIDE) || PyModule_AddIntMacro(module, BLOCK))
        Py_CLEAR(module);
    Py_XDECREF(names);
    return module;
}
