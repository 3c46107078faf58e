package libmlx5

// #include <stdlib.h>
// #include "requests.h"
import "C"

import (
	"cmp"
	"errors"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/uverbs"
)

// Library is libmlx5 as an oracle.Library.
type Library struct {
	bridge
	context *C.struct_ibv_context
	pd      *C.struct_ibv_pd
	srq     *C.struct_ibv_srq
	cqs     []*C.struct_ibv_cq
	ahs     []*C.struct_ibv_ah
	qps     map[int]*C.struct_ibv_qp
	// datagram tells by its number whether a queue pair is UD.
	datagram map[C.uint32_t]bool
	// times has those of the latest poll, for each queue with timestamps.
	times map[int][]time.Time
	// undo destroys all but the queue pairs, when run from its end.
	undo   []func() C.int
	pinner runtime.Pinner

	requests    *[C.MAX_BATCH]C.struct_request
	completions []C.struct_ibv_wc
}

// Open opens the first device of a kernel, with scatter to CQE off as Verbena
// has it. libmlx5 reads its other settings from the environment as usual.
func Open(kernel sys.Kernel) (*Library, error) {
	if err := os.Setenv("MLX5_SCATTER_TO_CQE", "0"); err != nil {
		return nil, err
	}
	l := &Library{bridge: bridge{kernel, map[C.int]sys.File{}, map[unsafe.Pointer][]byte{}}, qps: map[int]*C.struct_ibv_qp{}, datagram: map[C.uint32_t]bool{}}
	l.times = map[int][]time.Time{}
	l.requests = (*[C.MAX_BATCH]C.struct_request)(C.calloc(C.MAX_BATCH, C.sizeof_struct_request))
	return l, l.call(func() error {
		device, err := findDevice()
		if err != nil {
			return err
		}
		if l.context, err = C.ibv_open_device(device); l.context == nil {
			return failure("ibv_open_device", err)
		}
		l.undo = append(l.undo, func() C.int { return C.ibv_close_device(l.context) })
		if l.pd, err = C.ibv_alloc_pd(l.context); l.pd == nil {
			return failure("ibv_alloc_pd", err)
		}
		l.undo = append(l.undo, func() C.int { return C.ibv_dealloc_pd(l.pd) })
		return nil
	})
}

// findDevice runs once, since libibverbs remembers where sysfs is. The device
// then opens on whichever kernel is bridged.
var findDevice = sync.OnceValues(func() (*C.struct_ibv_device, error) {
	sysfs, err := describeDevice()
	defer func() { _ = os.RemoveAll(sysfs) }()
	if err := cmp.Or(err, os.Setenv("SYSFS_PATH", sysfs)); err != nil {
		return nil, err
	}
	defer func() { _ = os.Unsetenv("SYSFS_PATH") }()
	list, err := C.ibv_get_device_list(nil)
	if list == nil || *list == nil {
		return nil, failure("ibv_get_device_list", err)
	}
	return *list, nil
})

func failure(call string, errno error) error {
	return os.NewSyscallError(call, cmp.Or(errno, error(syscall.EIO)))
}

func status(call string, errno C.int) error {
	if errno == 0 {
		return nil
	}
	return failure(call, syscall.Errno(errno))
}

// Register implements oracle.Library.
func (l *Library) Register(buf []byte, access uverbs.Access) (key uint32, err error) {
	l.pinner.Pin(&buf[0])
	err = l.call(func() error {
		mr, err := C.register_memory(l.pd, C.uintptr_t(uintptr(unsafe.Pointer(&buf[0]))), C.size_t(len(buf)), C.uint(access))
		if mr == nil {
			return failure("ibv_reg_mr", err)
		}
		key, l.undo = uint32(mr.lkey), append(l.undo, func() C.int { return C.ibv_dereg_mr(mr) })
		return nil
	})
	return key, err
}

// RegisterDMABuf implements oracle.Library.
func (l *Library) RegisterDMABuf(buf uverbs.DMABuf, access uverbs.Access) (lkey, rkey uint32, err error) {
	err = l.call(func() error {
		mr, err := C.ibv_reg_dmabuf_mr(l.pd, C.uint64_t(buf.Offset), C.size_t(buf.Len), C.uint64_t(buf.Addr), C.int(buf.FD), C.int(access))
		if mr == nil {
			return failure("ibv_reg_dmabuf_mr", err)
		}
		lkey, rkey, l.undo = uint32(mr.lkey), uint32(mr.rkey), append(l.undo, func() C.int { return C.ibv_dereg_mr(mr) })
		return nil
	})
	return lkey, rkey, err
}

// AllocMW implements oracle.Library.
func (l *Library) AllocMW() (key uint32, err error) {
	err = l.call(func() error {
		mw, err := C.ibv_alloc_mw(l.pd, C.IBV_MW_TYPE_2)
		if mw == nil {
			return failure("ibv_alloc_mw", err)
		}
		key, l.undo = uint32(mw.rkey), append(l.undo, func() C.int { return C.ibv_dealloc_mw(mw) })
		return nil
	})
	return key, err
}

// CreateCQ implements oracle.Library.
func (l *Library) CreateCQ(depth int) (granted int, err error) { return l.createCQ(depth, false) }

// CreateTimedCQ implements oracle.Library.
func (l *Library) CreateTimedCQ(depth int) (granted int, err error) {
	l.times[len(l.cqs)] = nil
	return l.createCQ(depth, true)
}

// Times implements oracle.Library.
func (l *Library) Times(cq int) []time.Time { return l.times[cq] }

// Moderate implements oracle.Library.
func (l *Library) Moderate(cq, count int, period time.Duration) error {
	return l.call(func() error {
		return status("ibv_modify_cq", C.moderate(l.cqs[cq], C.uint16_t(count), C.uint16_t(period.Microseconds())))
	})
}

func (l *Library) createCQ(depth int, timed bool) (granted int, err error) {
	err = l.call(func() error {
		channel, err := C.ibv_create_comp_channel(l.context)
		if channel == nil {
			return failure("ibv_create_comp_channel", err)
		}
		l.undo = append(l.undo, func() C.int { return C.ibv_destroy_comp_channel(channel) })
		var cq *C.struct_ibv_cq
		if timed {
			cq, err = C.create_timed_cq(l.context, C.int(depth), channel)
		} else {
			cq, err = C.ibv_create_cq(l.context, C.int(depth), nil, channel, 0)
		}
		if cq == nil {
			return failure("ibv_create_cq", err)
		}
		granted, l.cqs, l.undo = int(cq.cqe), append(l.cqs, cq), append(l.undo, func() C.int { return C.ibv_destroy_cq(cq) })
		return nil
	})
	return granted, err
}

// CreateSRQ implements oracle.Library.
func (l *Library) CreateSRQ(config uverbs.SRQConfig) (uverbs.SRQConfig, error) {
	init := &C.struct_ibv_srq_init_attr{attr: C.struct_ibv_srq_attr{max_wr: C.uint32_t(config.Depth), max_sge: C.uint32_t(config.SGEs)}}
	err := l.call(func() (err error) {
		if l.srq, err = C.ibv_create_srq(l.pd, init); l.srq == nil {
			return failure("ibv_create_srq", err)
		}
		l.undo = append(l.undo, func() C.int { return C.ibv_destroy_srq(l.srq) })
		return nil
	})
	return uverbs.SRQConfig{Depth: int(init.attr.max_wr), SGEs: int(init.attr.max_sge)}, err
}

func convertPath(path uverbs.AHAttr) C.struct_ibv_ah_attr {
	attr := C.struct_ibv_ah_attr{
		port_num: C.uint8_t(path.Port), dlid: C.uint16_t(path.LID), sl: C.uint8_t(path.SL),
		src_path_bits: C.uint8_t(path.PathBits), static_rate: C.uint8_t(path.Rate),
	}
	if path.GID.IsValid() {
		attr.is_global = 1
		attr.grh = C.struct_ibv_global_route{
			dgid: path.GID.As16(), flow_label: C.uint32_t(path.FlowLabel), sgid_index: C.uint8_t(path.GIDIndex),
			hop_limit: C.uint8_t(path.HopLimit), traffic_class: C.uint8_t(path.TrafficClass),
		}
	}
	return attr
}

// CreateAH implements oracle.Library.
func (l *Library) CreateAH(path uverbs.AHAttr) error {
	return l.call(func() error {
		attr := convertPath(path)
		ah, err := C.ibv_create_ah(l.pd, &attr)
		if ah == nil {
			return failure("ibv_create_ah", err)
		}
		l.ahs, l.undo = append(l.ahs, ah), append(l.undo, func() C.int { return C.ibv_destroy_ah(ah) })
		return nil
	})
}

// Close implements oracle.Library.
func (l *Library) Close() error {
	defer l.pinner.Unpin()
	defer C.free(unsafe.Pointer(l.requests))
	var err error
	for slot := range l.qps {
		err = errors.Join(err, l.DestroyQP(slot))
	}
	for _, destroy := range slices.Backward(l.undo) {
		err = errors.Join(err, l.call(func() error { return status("destroy", destroy()) }))
	}
	return err
}

// Handles returns a struct ibv_qp and a struct ibv_cq, for C code that times them.
func (l *Library) Handles(slot, cq int) (ibvQP, ibvCQ unsafe.Pointer) {
	return unsafe.Pointer(l.qps[slot]), unsafe.Pointer(l.cqs[cq])
}
