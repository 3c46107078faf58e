// Package libmlx5 runs the system's unmodified libibverbs and libmlx5 on a
// kernel that is written in Go. It needs gcc, libibverbs-dev and
// ibverbs-providers. Use it from one goroutine at a time.
package libmlx5

/*
#cgo LDFLAGS: -libverbs -Wl,--no-as-needed -lmlx5
#include <stddef.h>
enum { DEVICE_MAJOR = 231, DEVICE_MINOR = 192 };
void divert(int on);
*/
import "C"

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/sys"
)

// bridge is what the library holds of one kernel.
type bridge struct {
	kernel   sys.Kernel
	files    map[C.int]sys.File
	mappings map[unsafe.Pointer][]byte
}

// current is the bridge of the call in progress.
var current *bridge

// call runs C code whose system calls on the device go to the kernel.
func (b *bridge) call(control func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	current = b
	C.divert(1)
	defer C.divert(0)
	return control()
}

// withFile runs a system call on a descriptor that the library opened, or that
// a command gave it.
func withFile(fd C.int, call func(sys.File) (int, error)) C.long {
	if current.files[fd] == nil {
		file, err := current.kernel.Adopt(int(fd), "libibverbs")
		if err != nil {
			return answer(0, err)
		}
		current.files[fd] = file
	}
	return answer(call(current.files[fd]))
}

func answer(result int, err error) C.long {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return -C.long(errno)
	} else if err != nil {
		return -C.long(syscall.EIO)
	}
	return C.long(result)
}

//export bridgeOpen
func bridgeOpen(path *C.char) C.long {
	file, err := current.kernel.Open(C.GoString(path))
	if err != nil {
		return answer(0, err)
	}
	current.files[C.int(file.Fd())] = file
	return C.long(file.Fd())
}

//export bridgeIoctl
func bridgeIoctl(fd C.int, request C.ulong, arg unsafe.Pointer) C.long {
	return withFile(fd, func(f sys.File) (int, error) { return 0, f.Ioctl(uintptr(request), arg) })
}

//export bridgeMap
func bridgeMap(fd C.int, offset C.long, length C.size_t, protection C.int) C.long {
	return withFile(fd, func(f sys.File) (int, error) {
		mapping, err := f.Map(int64(offset), int(length), when(protection == syscall.PROT_READ, sys.ReadOnly))
		start := unsafe.Pointer(unsafe.SliceData(mapping))
		if err == nil {
			current.mappings[start] = mapping
		}
		return int(uintptr(start)), err
	})
}

// bridgeUnmap returns 0 for a mapping that is not the kernel's.
//
//export bridgeUnmap
func bridgeUnmap(start unsafe.Pointer) C.long {
	mapping := current.mappings[start]
	if mapping == nil {
		return 0
	}
	delete(current.mappings, start)
	return answer(1, current.kernel.Unmap(mapping))
}

//export bridgeRead
func bridgeRead(fd C.int, into unsafe.Pointer, length C.size_t) C.long {
	return withFile(fd, func(f sys.File) (int, error) { return f.Read(unsafe.Slice((*byte)(into), length)) })
}

//export bridgeClose
func bridgeClose(fd C.int) C.long {
	defer delete(current.files, fd)
	return withFile(fd, func(f sys.File) (int, error) { return 0, f.Close() })
}

// RingDoorbells does for libmlx5 what Verbena does itself on a simulated
// adapter: it calls the kernel's hook for each register that has been written.
func (b *bridge) RingDoorbells() {
	for _, page := range b.mappings {
		for _, offset := range []int{0x20, 0x800, 0x900, 0xa00, 0xb00} {
			if [8]byte(page[offset:]) != [8]byte{} {
				b.kernel.DoorbellHook()(unsafe.Pointer(&page[offset]), 0)
			}
		}
	}
}

// describeDevice makes a sysfs that lists one ConnectX-5.
func describeDevice() (root string, err error) {
	if root, err = os.MkdirTemp("", "sysfs"); err != nil {
		return "", err
	}
	for name, text := range map[string]string{
		"infiniband_verbs/abi_version":         "6",
		"infiniband_verbs/uverbs0/ibdev":       "mlx5_0",
		"infiniband_verbs/uverbs0/dev":         fmt.Sprintf("%d:%d", C.DEVICE_MAJOR, C.DEVICE_MINOR),
		"infiniband_verbs/uverbs0/abi_version": "1",
		"infiniband/mlx5_0/node_type":          "1: CA",
		"infiniband/mlx5_0/device/modalias":    "pci:v000015B3d00001017sv000015B3sd00000007bc02sc00i00",
	} {
		path := filepath.Join(root, "class", name)
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text+"\n"), 0o600))
	}
	return root, err
}
