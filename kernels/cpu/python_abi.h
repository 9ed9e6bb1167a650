/* The part of CPython's stable ABI, as of 3.11, that module.c uses.
 *
 * Python.h is absent where Python came without its development package, and describes only the system that
 * it was installed on. These declarations hold for every system and every later Python.
 */
#ifndef QEM_CPU_PYTHON_ABI_H
#define QEM_CPU_PYTHON_ABI_H

#include <stddef.h>

#ifdef _WIN32
#define FROM_PYTHON extern __declspec(dllimport)
#define PyMODINIT_FUNC __declspec(dllexport) PyObject *
#else
#define FROM_PYTHON extern
#define PyMODINIT_FUNC __attribute__((visibility("default"))) PyObject *
#endif

typedef ptrdiff_t Py_ssize_t;

typedef struct {
    Py_ssize_t ob_refcnt;
    void *ob_type;
} PyObject;

typedef struct {
    void *buf;
    PyObject *obj;
    Py_ssize_t len, itemsize;
    int readonly, ndim;
    char *format;
    Py_ssize_t *shape, *strides, *suboffsets;
    void *internal;
} Py_buffer;
enum { PyBUF_STRIDED = 0x19 }; /* writable, and with any strides */

#define Py_CLEANUP_SUPPORTED 0x20000

enum { METH_VARARGS = 1, METH_NOARGS = 4 };
typedef struct {
    const char *ml_name;
    PyObject *(*ml_meth)(PyObject *module, PyObject *args);
    int ml_flags;
    const char *ml_doc;
} PyMethodDef;

#define PyModuleDef_HEAD_INIT {.ob_base = {.ob_refcnt = 1}}
typedef struct PyModuleDef {
    struct {
        PyObject ob_base;
        void *m_init;
        Py_ssize_t m_index;
        PyObject *m_copy;
    } m_base;
    const char *m_name, *m_doc;
    Py_ssize_t m_size;
    PyMethodDef *m_methods;
    void *m_slots, *m_traverse, *m_clear, *m_free;
} PyModuleDef;

/* One to a line: setup.py makes Windows' import library from them. */
FROM_PYTHON PyObject _Py_NoneStruct;
FROM_PYTHON PyObject *PyExc_OSError;
FROM_PYTHON PyObject *PyExc_OverflowError;
FROM_PYTHON PyObject *PyExc_ValueError;
FROM_PYTHON int PyArg_ParseTuple(PyObject *args, const char *format, ...);
FROM_PYTHON void PyBuffer_Release(Py_buffer *buffer);
FROM_PYTHON PyObject *PyErr_NoMemory(void);
FROM_PYTHON PyObject *PyErr_SetFromErrno(PyObject *kind);
FROM_PYTHON void PyErr_SetString(PyObject *kind, const char *message);
FROM_PYTHON void PyEval_RestoreThread(void *thread);
FROM_PYTHON void *PyEval_SaveThread(void);
FROM_PYTHON PyObject *PyLong_FromLongLong(long long value);
FROM_PYTHON PyObject *PyModuleDef_Init(PyModuleDef *definition);
FROM_PYTHON int PyObject_GetBuffer(PyObject *object, Py_buffer *buffer, int flags);
FROM_PYTHON PyObject *Py_NewRef(PyObject *object);

#define Py_None (&_Py_NoneStruct)

#endif
