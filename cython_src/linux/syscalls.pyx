"""Host memory from Linux, by direct system calls with the GIL released."""

import os

from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport EFAULT, EINVAL, EIO, ENOMEM, ENOSYS, EPERM, errno
from libc.stdint cimport uintptr_t
from libc.string cimport memset
from posix.mman cimport (
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_HUGETLB,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_READ,
    PROT_WRITE,
    mmap,
    munmap,
)

cimport cython

from .lazy_pages cimport remap
from .prefault_threads cimport populate_in_parallel

cdef extern from "compiler.h":
    """
    #include <linux/futex.h>
    #include <sys/syscall.h>
    #include <unistd.h>

    /* Like `touch`, but the kernel writes, so a missing page is EFAULT and not SIGBUS. */
    static long touch_in_kernel(uintptr_t address) {
        return syscall(SYS_futex, address, (long)FUTEX_WAKE_OP_PRIVATE, 0L, 0L, address,
                       (long)FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0));
    }
    """
    void touch(uintptr_t address) noexcept nogil
    long touch_in_kernel(uintptr_t address) noexcept nogil
    long syscall(long number, ...) noexcept nogil
    const long SYS_get_mempolicy, SYS_madvise, SYS_mbind, SYS_mincore
    const long SYS_move_pages, SYS_set_mempolicy

cdef enum:
    MAP_HUGE_SHIFT = 26
    MPOL_F_MEMS_ALLOWED = 4
    MPOL_MF_MOVE = 2
    WORD_BITS = 64
    MASK_WORDS = 64  # four times the most nodes that Linux can be built for

MADV_FREE, MADV_HUGEPAGE, MADV_NOHUGEPAGE = 8, 14, 15
MPOL_DEFAULT, MPOL_PREFERRED, MPOL_BIND, MPOL_INTERLEAVE = range(4)

cdef size_t page_size = os.sysconf("SC_PAGE_SIZE")
PAGE_SIZE = page_size

cdef dict NUMA_REMEDIES = {
    EPERM: "A container must allow the call: docker run --cap-add SYS_NICE",
    ENOSYS: "This kernel or sandbox has no NUMA support",
    EINVAL: "A node must exist, have memory and be in this process's cpuset",
    EIO: "Some pages are on another node: bind memory before touching it",
}
cdef dict MOVE_REMEDIES = {
    **NUMA_REMEDIES,
    EPERM: "A container must allow the call: add move_pages to its seccomp profile",
}
cdef dict MAP_REMEDIES = {ENOMEM: "Free some memory, or raise ulimit -v or vm.max_map_count"}
cdef dict HUGETLB_REMEDIES = {
    ENOMEM: "Reserve more in /sys/kernel/mm/hugepages/*/nr_hugepages",
    EINVAL: "The sizes that this kernel has are in /sys/kernel/mm/hugepages",
    EFAULT: "Raise the cgroup's hugetlb limit (in Kubernetes, the hugepages-* resource)",
}
cdef dict POPULATE_REMEDIES = {
    ENOMEM: "Free some memory, or raise the cgroup's limit",
    EFAULT: "The file is shorter than the mapping, or its file system is full",
}


cdef failure(int error, str call, dict remedies):
    remedy = f". {remedies[error]}" if error in remedies else ""
    return OSError(error, f"{call} failed: {os.strerror(error)}{remedy}")


cdef int call(
    long number, size_t a, size_t b, size_t c, size_t d=0, size_t e=0, size_t f=0
) noexcept:
    """Make a system call, and return its errno or 0."""
    cdef int error
    with nogil:
        error = errno if syscall(number, a, b, c, d, e, f) < 0 else 0
    return error


cdef int unmap(uintptr_t address, size_t length) noexcept:
    cdef int error
    with nogil:
        error = errno if length and munmap(<void*>address, length) else 0
    return error


cdef inline size_t round_up(size_t size, size_t unit) noexcept:
    return (size + unit - 1) & ~(unit - 1)


@cython.final
cdef class Mapping:
    """Pages that are unmapped when this object and its views have died.

    They are private and zero-filled, or shared with the file `fd`, which may be closed
    afterwards. A `huge_page_size` takes them from the reserved huge pages of that size.
    """

    def __cinit__(
        self, Py_ssize_t size, *, fd=None, size_t alignment=0, size_t huge_page_size=0
    ):
        cdef unsigned flags = MAP_PRIVATE | MAP_ANONYMOUS if fd is None else MAP_SHARED
        cdef int descriptor = -1 if fd is None else fd
        cdef int error
        cdef size_t length, slack = 0
        cdef void* address
        if size <= 0:
            raise failure(EINVAL, f"mmap of {size} bytes", {})
        if alignment & (alignment - 1) or huge_page_size & (huge_page_size - 1):
            raise ValueError(
                f"alignment={alignment}, huge_page_size={huge_page_size}: "
                "expected powers of two"
            )
        if fd is not None and (alignment or huge_page_size):
            raise ValueError("a file decides its own alignment and page size")
        self.page_size = huge_page_size or page_size
        self.may_lack_pages = huge_page_size or fd is not None
        self.is_lazy = not self.may_lack_pages
        self.alignment = alignment
        length = round_up(size, self.page_size)
        if huge_page_size:
            flags |= MAP_HUGETLB | (int(huge_page_size).bit_length() - 1) << MAP_HUGE_SHIFT
        elif alignment > page_size:
            slack = alignment - page_size
        with nogil:
            address = mmap(NULL, length + slack, PROT_READ | PROT_WRITE, flags, descriptor, 0)
            error = errno
        if address == MAP_FAILED:
            remedies = HUGETLB_REMEDIES if huge_page_size else MAP_REMEDIES
            raise failure(error, f"mmap of {size} bytes", remedies)
        self.ptr, self.size, self.owned = <uintptr_t>address, size, length + slack
        if slack:
            self.trim(round_up(self.ptr, alignment) - self.ptr, length)

    cdef int trim(self, size_t head, size_t length) except -1:
        cdef int error = unmap(self.ptr, head)
        if not error:
            self.ptr += head
            self.owned -= head
            error = unmap(self.ptr + length, self.owned - length)
        if error:
            raise failure(error, "munmap of a mapping's margin", MAP_REMEDIES)
        self.owned = length
        return 0

    cdef bint resize(self, size_t size) noexcept:
        """Keep the pages, perhaps at another address. It holds the GIL, unlike the rest."""
        cdef size_t length = round_up(size, page_size)
        cdef uintptr_t address = 0
        if self.is_lazy and self.owned and not self.views:
            address = remap(self.ptr, self.owned, length, self.alignment)
        if address:
            self.ptr, self.size, self.owned = address, size, length
        return address != 0

    def __dealloc__(self):
        cdef int error = unmap(self.ptr, self.owned)
        if error:
            raise failure(error, f"munmap of {self.size} bytes", MAP_REMEDIES)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, <void*>self.ptr, self.size, False, flags)
        self.views += 1

    def __releasebuffer__(self, Py_buffer* view):
        self.views -= 1

    def close(self):
        """Unmap now, so that a traceback which holds this object holds no memory."""
        if self.views:
            raise BufferError(f"cannot unmap memory that has {self.views} views")
        cdef uintptr_t address = self.ptr
        cdef size_t length = self.owned
        self.ptr = self.size = self.owned = 0
        cdef int error = unmap(address, length)
        if error:
            raise failure(error, f"munmap of {length} bytes", MAP_REMEDIES)

    def leak(self):
        """Never unmap: the driver may still hold these addresses."""
        self.owned = 0

    def populate(self, size_t offset, size_t length):
        """Fault pages in for writing, and keep their contents. Never SIGBUS."""
        if offset % self.page_size or offset > self.size or length > self.size - offset:
            raise ValueError(
                f"{length} bytes at {offset} are not pages of a mapping of {self.size} bytes"
            )
        cdef uintptr_t start = self.ptr + offset
        cdef int error
        self.is_lazy = False
        self.views += 1
        with nogil:
            error = populate_in_parallel(start, length, self.page_size)
        if error in (EINVAL, ENOSYS, EPERM):  # before Linux 5.14, or in a sandbox
            with nogil:
                error = self.touch_pages(start, start + length)
        self.views -= 1
        if error:
            remedies = HUGETLB_REMEDIES if self.page_size > page_size else POPULATE_REMEDIES
            raise failure(error, f"populating {self.size} bytes", remedies)

    cdef int touch_pages(self, uintptr_t address, uintptr_t end) noexcept nogil:
        while address < end:
            if not self.may_lack_pages:
                touch(address)
            elif touch_in_kernel(address) < 0:
                return errno
            address += self.page_size
        return 0


def madvise(uintptr_t address, size_t size, int advice):
    cdef int error = call(SYS_madvise, address, size, advice)
    if error:
        raise failure(error, f"madvise({advice}) of {size} bytes", {})


def is_resident(uintptr_t address):
    """Tell whether the page at `address` is in memory, without faulting it in."""
    cdef unsigned char state = 0
    cdef int error = call(SYS_mincore, address & ~(page_size - 1), 1, <size_t>&state)
    if error:
        raise failure(error, "mincore", {})
    return bool(state & 1)


cdef size_t write_mask(unsigned long* mask, nodes) except 0:
    """Return `maxnode`, of which the kernel reads one bit fewer than it says."""
    cdef size_t bit, words = 1
    memset(mask, 0, MASK_WORDS * sizeof(unsigned long))
    for node in nodes:
        if not 0 <= node < MASK_WORDS * WORD_BITS:
            raise failure(EINVAL, f"naming node {node}", NUMA_REMEDIES)
        bit = node
        mask[bit // WORD_BITS] |= 1UL << bit % WORD_BITS
        words = max(words, bit // WORD_BITS + 1)
    return words * WORD_BITS + 1


def mbind(uintptr_t address, size_t size, int mode, nodes):
    """Set the policy for the pages of a range that are faulted in from now on."""
    cdef unsigned long[MASK_WORDS] mask
    cdef size_t maxnode = write_mask(mask, nodes)
    cdef int error = call(SYS_mbind, address, size, mode, <size_t>&mask[0], maxnode)
    if error:
        raise failure(error, f"mbind to nodes {list(nodes)}", NUMA_REMEDIES)


def set_mempolicy(int mode, nodes):
    """Set the calling thread's policy."""
    cdef unsigned long[MASK_WORDS] mask
    cdef size_t maxnode = write_mask(mask, nodes)
    cdef int error = call(SYS_set_mempolicy, mode, <size_t>&mask[0], maxnode)
    if error:
        raise failure(error, f"set_mempolicy to nodes {list(nodes)}", NUMA_REMEDIES)


cdef tuple read_policy(int flags):
    cdef unsigned long[MASK_WORDS] mask
    cdef int word, bit, mode = 0
    memset(mask, 0, sizeof(mask))
    cdef int error = call(
        SYS_get_mempolicy, <size_t>&mode, <size_t>&mask[0], MASK_WORDS * WORD_BITS, 0, flags
    )
    if error:
        raise failure(error, "get_mempolicy", NUMA_REMEDIES)
    nodes = []
    for word in range(MASK_WORDS):
        for bit in range(WORD_BITS if mask[word] else 0):
            if mask[word] >> bit & 1:
                nodes.append(word * WORD_BITS + bit)
    return mode, nodes


def get_mempolicy():
    """Return the calling thread's mode and nodes, as `set_mempolicy` takes them."""
    return read_policy(0)


def allowed_nodes():
    return read_policy(MPOL_F_MEMS_ALLOWED)[1]


def move_pages(const uintptr_t[::1] pages, const int[::1] targets, int[::1] status):
    """Move pages, or with no `targets` only ask. `status` gets each node, or -errno."""
    cdef Py_ssize_t count = pages.shape[0]
    if status.shape[0] != count or (targets is not None and targets.shape[0] != count):
        raise ValueError(f"expected one status and one target for each of {count} pages")
    if count == 0:
        return
    cdef size_t nodes = 0 if targets is None else <size_t>&targets[0]
    cdef int error = call(
        SYS_move_pages, 0, count, <size_t>&pages[0], nodes, <size_t>&status[0], MPOL_MF_MOVE
    )
    if error:
        raise failure(error, "move_pages", MOVE_REMEDIES)
