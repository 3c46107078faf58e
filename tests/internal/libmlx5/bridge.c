// These stand in for libc's functions, so that the unmodified libibverbs and
// libmlx5 reach a Go kernel. They divert only on a thread that is inside a
// control-path call; everything else, Go's runtime included, passes through.
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "_cgo_export.h"

static __thread int diverting;

void divert(int on) { diverting = on; }

// Go answers as a kernel does, with a negative errno.
static long finish(long result)
{
	diverting = 1;
	if (result >= 0)
		return result;
	errno = -result;
	return -1;
}

#define IN_GO(call) (diverting = 0, finish(call))

static int is_device(const char *path) { return diverting && !strncmp(path, "/dev/infiniband/", 16); }

static int is_bridged(int fd) { return diverting && fd >= 0 && syscall(SYS_fcntl, fd, F_GETFD) < 0; }

static int describe_device(struct stat *status)
{
	*status = (struct stat){.st_mode = S_IFCHR | 0666, .st_rdev = makedev(DEVICE_MAJOR, DEVICE_MINOR)};
	return 0;
}

int open(const char *path, int flags, ...)
{
	va_list rest;
	va_start(rest, flags);
	int mode = va_arg(rest, int);
	va_end(rest);
	return is_device(path) ? IN_GO(bridgeOpen((char *)path)) : syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int ioctl(int fd, unsigned long request, ...)
{
	va_list rest;
	va_start(rest, request);
	void *arg = va_arg(rest, void *);
	va_end(rest);
	return is_bridged(fd) ? IN_GO(bridgeIoctl(fd, request, arg)) : syscall(SYS_ioctl, fd, request, arg);
}

void *mmap(void *at, size_t length, int protection, int flags, int fd, off_t offset)
{
	return (void *)(is_bridged(fd) ? IN_GO(bridgeMap(fd, offset, length, protection)) : syscall(SYS_mmap, at, length, protection, flags, fd, offset));
}

int munmap(void *at, size_t length) { return diverting && IN_GO(bridgeUnmap(at)) ? 0 : syscall(SYS_munmap, at, length); }

ssize_t read(int fd, void *into, size_t length) { return is_bridged(fd) ? IN_GO(bridgeRead(fd, into, length)) : syscall(SYS_read, fd, into, length); }

int close(int fd) { return is_bridged(fd) ? IN_GO(bridgeClose(fd)) : syscall(SYS_close, fd); }

int stat(const char *path, struct stat *status) { return is_device(path) ? describe_device(status) : fstatat(AT_FDCWD, path, status, 0); }

int fstat(int fd, struct stat *status) { return is_bridged(fd) ? describe_device(status) : fstatat(fd, "", status, AT_EMPTY_PATH); }

// A library that was built for glibc before 2.33 calls these instead.
int __xstat(int version, const char *path, struct stat *status) { return stat(path, status); }

int __fxstat(int version, int fd, struct stat *status) { return fstat(fd, status); }

// Without RDMA netlink, libibverbs finds its devices under SYSFS_PATH.
int socket(int domain, int type, int protocol)
{
	if (diverting && domain == AF_NETLINK && protocol == NETLINK_RDMA)
		return finish(-EPROTONOSUPPORT);
	return syscall(SYS_socket, domain, type, protocol);
}
