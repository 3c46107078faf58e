package stage

import (
	"errors"
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testing/must"
)

// MapFile maps a new file in dir that holds text, shared, until the test ends.
func MapFile(t testing.TB, dir string, text []byte, protection int) (mapped []byte, file *os.File) {
	t.Helper()
	file, err := os.CreateTemp(dir, "mapped")
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, errors.Join(file.Close(), os.Remove(file.Name()))) })
	_, err = file.Write(text)
	must.OK(t, err)
	mapped, err = unix.Mmap(int(file.Fd()), 0, len(text), protection, unix.MAP_SHARED)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, unix.Munmap(mapped)) })
	return mapped, file
}

// DMABuf returns a dma-buf of ordinary memory, and that memory, until the test ends. It
// needs the guest, and skips on a kernel without udmabuf.
func DMABuf(t testing.TB, size int) (buffer *os.File, memory []byte) {
	t.Helper()
	device, err := os.OpenFile("/dev/udmabuf", os.O_RDWR, 0)
	if errors.Is(err, os.ErrNotExist) && OldKernel() {
		t.Skip("Debian's Linux 6.1 has no udmabuf")
	}
	must.OK(t, err)
	defer func() { must.OK(t, device.Close()) }()
	pages, err := unix.MemfdCreate("dma-buf", unix.MFD_ALLOW_SEALING|unix.MFD_CLOEXEC)
	must.OK(t, err)
	defer func() { must.OK(t, unix.Close(pages)) }()
	must.OK(t, unix.Ftruncate(pages, int64(size)))
	_, err = unix.FcntlInt(uintptr(pages), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK)
	must.OK(t, err)
	memory, err = unix.Mmap(pages, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	must.OK(t, err)
	t.Cleanup(func() { must.OK(t, unix.Munmap(memory)) })

	const udmabufCreate, closeOnExec = 0x40187542, 1
	request := struct {
		memfd, flags uint32
		offset, size uint64
	}{uint32(pages), closeOnExec, 0, uint64(size)}
	fd, _, errno := unix.Syscall(unix.SYS_IOCTL, device.Fd(), udmabufCreate, uintptr(unsafe.Pointer(&request)))
	if errno != 0 {
		t.Fatal("UDMABUF_CREATE:", errno)
	}
	buffer = os.NewFile(fd, "dma-buf")
	t.Cleanup(func() { _ = buffer.Close() }) // the test may have closed it
	return buffer, memory
}
