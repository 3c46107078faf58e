package ioctl_test

import (
	"bytes"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"github.com/google/go-cmp/cmp"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/ioctl"
)

// kernel answers a command the way the real one reads it: through addresses.
type kernel func(header *abi.IbUverbsIoctlHdr, attrs []abi.IbUverbsAttr) error

func (k kernel) Ioctl(request uintptr, arg unsafe.Pointer) error {
	if request != abi.RDMA_VERBS_IOCTL {
		return syscall.ENOTTY
	}
	header := (*abi.IbUverbsIoctlHdr)(arg)
	return k(header, unsafe.Slice((*abi.IbUverbsAttr)(unsafe.Add(arg, unsafe.Sizeof(*header))), header.NumAttrs))
}

func pointedAt(attr *abi.IbUverbsAttr) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&attr.Data)), attr.Len)
}

func TestEncoding(t *testing.T) {
	long := []byte("longer than a word")
	channel := ioctl.New(kernel(func(header *abi.IbUverbsIoctlHdr, attrs []abi.IbUverbsAttr) error {
		if want := (abi.IbUverbsIoctlHdr{Length: 24 + 8*16, ObjectId: 3, MethodId: 5, NumAttrs: 8, DriverId: 14}); *header != want {
			t.Errorf("header %+v, want %+v", *header, want)
		}
		if diff := cmp.Diff([]abi.IbUverbsAttr{
			{AttrId: 1, Len: 8, Flags: 1, Data: 77},
			{AttrId: 2, Len: 4, Flags: 0, Data: 9},
			{AttrId: 3, Len: 0, Flags: 1, Data: 6},
			{AttrId: 4, Len: 0, Flags: 1, Data: 11},
			{AttrId: 5, Len: 8, Flags: 1, Data: abi.Decode[uint64]([]byte("one word"))},
			{AttrId: 6, Len: 0, Flags: 1},
		}, attrs[:6]); diff != "" {
			t.Error(diff)
		}
		if got := pointedAt(&attrs[6]); !bytes.Equal(got, long) {
			t.Errorf("input %q", got)
		}
		attrs[5].Data = 42
		copy(pointedAt(&attrs[7]), "ok")
		return nil
	}), 14)

	var handle uint32
	short := []byte("????")
	err := channel.Call(3, 5, ioctl.Const(1, 77), ioctl.Uint32(2, 9).Optional(), ioctl.Attr{}, ioctl.Handle(3, 6), ioctl.FD(4, 11),
		ioctl.In(5, []byte("one word")), ioctl.DriverIn(nil), ioctl.NewHandle(6, &handle), ioctl.In(7, long), ioctl.Out(8, short))
	if err != nil || handle != 42 || string(short) != "ok\x00\x00" {
		t.Errorf("handle %d, output %q, error %v", handle, short, err)
	}
}

func TestFailureLeavesResultsAlone(t *testing.T) {
	channel := ioctl.New(kernel(func(_ *abi.IbUverbsIoctlHdr, attrs []abi.IbUverbsAttr) error {
		attrs[0].Data = 42 // The kernel writes a handle before it runs the method.
		return syscall.EINVAL
	}), 1)
	var handle uint32
	result := []byte("before")
	err := channel.Call(0, 0, ioctl.NewHandle(0, &handle), ioctl.Out(1, result))
	if !errors.Is(err, syscall.EINVAL) || handle != 0 || string(result) != "before" {
		t.Errorf("handle %d, output %q, error %v", handle, result, err)
	}
}

//go:noinline
func growStack(depth int) byte {
	var frame [1024]byte
	if depth > 0 {
		frame[depth] = growStack(depth - 1)
	}
	return frame[depth/2]
}

func TestBuffersSurviveAMovingStack(t *testing.T) {
	channel := ioctl.New(kernel(func(_ *abi.IbUverbsIoctlHdr, attrs []abi.IbUverbsAttr) error {
		growStack(512)
		runtime.GC()
		copy(pointedAt(&attrs[2]), pointedAt(&attrs[1]))
		return nil
	}), 1)
	in, out := [4]uint64{1, 2, 3, 4}, [4]uint64{}
	if err := channel.Invoke(9, ioctl.Payload{In: abi.Bytes(&in), Out: abi.Bytes(&out)}, ioctl.Payload{}); err != nil || out != in {
		t.Errorf("output %v, error %v", out, err)
	}
}

func TestLimits(t *testing.T) {
	channel := ioctl.New(kernel(func(*abi.IbUverbsIoctlHdr, []abi.IbUverbsAttr) error { return nil }), 1)
	if err := channel.Call(0, 0, ioctl.Out(0, make([]byte, ioctl.MaxBuffer))); err != nil {
		t.Error(err)
	}
	for limit, attrs := range map[int][]ioctl.Attr{
		ioctl.MaxBuffer: {ioctl.In(0, make([]byte, ioctl.MaxBuffer+1))},
		ioctl.MaxAttrs:  make([]ioctl.Attr, ioctl.MaxAttrs+1),
	} {
		if err := channel.Call(0, 0, attrs...); err == nil || !strings.Contains(err.Error(), fmt.Sprint(limit)) {
			t.Errorf("beyond %d: %v", limit, err)
		}
	}
}

func TestInvokeAllocatesNothing(t *testing.T) {
	if sys.RaceEnabled {
		t.Skip("under the race detector, pools drop their contents")
	}
	channel := ioctl.New(kernel(func(*abi.IbUverbsIoctlHdr, []abi.IbUverbsAttr) error { return nil }), 1)
	if allocations := testing.AllocsPerRun(100, func() {
		var in, out [4]uint64
		_ = channel.Invoke(9, ioctl.Payload{In: abi.Bytes(&in), Out: abi.Bytes(&out)}, ioctl.Payload{})
	}); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}
