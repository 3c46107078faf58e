package mlx5

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/ioctl"
)

// A user access region (UAR) is 4 KiB of the adapter's registers. A larger
// system page maps several, with consecutive ids.
const (
	uarSize         = 4096
	uarCQDoorbell   = 0x20
	uarSendDoorbell = 0x800
	blueFlamePerUAR = 2

	// blueFlameBudget is how many registers one open device takes from the
	// adapter's supply, which all processes share.
	blueFlameBudget = 16
)

// register is where a queue pair rings.
type register struct {
	uar     uint32
	address unsafe.Pointer
	// half is the size of each half of a BlueFlame register, and 0 for the
	// shared doorbell. Writes alternate between the halves, also from one
	// owner of the register to the next.
	half uintptr
}

// registers hands out doorbells. A BlueFlame register takes a whole request in
// a burst of stores, so it serves one queue pair at a time and needs no lock.
// All other queue pairs, and every CQ, share one uncached page, where a
// doorbell is a single store. It is safe for concurrent use.
type registers struct {
	device      provider.Device
	channel     *ioctl.Channel
	size        uintptr // of a BlueFlame register; 0 without write-combining
	uarsPerPage int

	shared     register
	cqDoorbell unsafe.Pointer

	mu        sync.Mutex
	pages     []*provider.Mapping
	free      []register
	allocated int
}

func (r *registers) open(device provider.Device, response *abi.Mlx5IbAllocUcontextResp) error {
	r.device, r.channel = device, ioctl.New(device.File, abi.RDMA_DRIVER_MLX5)
	r.size, r.uarsPerPage = uintptr(response.BfRegSize), max(int(response.NumUarsPerPage), 1)
	page, id, err := r.mapPage(abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC)
	if err != nil {
		return fmt.Errorf("allocate a doorbell page: %w", err)
	}
	r.shared = register{uar: id, address: unsafe.Add(page, uarSendDoorbell)}
	r.cqDoorbell = unsafe.Add(page, uarCQDoorbell)
	return nil
}

func (r *registers) mapPage(kind uint64) (page unsafe.Pointer, id uint32, err error) {
	var handle, length uint32
	var offset int64
	err = r.channel.Call(abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC,
		ioctl.NewHandle(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, &handle),
		ioctl.Const(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE, kind),
		ioctl.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, abi.Bytes(&offset)),
		ioctl.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, abi.Bytes(&length)),
		ioctl.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, abi.Bytes(&id)))
	if err != nil {
		return nil, 0, err
	}
	mapping, err := r.device.MapFile(offset, int(length), sys.WriteOnly)
	if err != nil {
		return nil, 0, errors.Join(err, r.channel.Call(abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_DESTROY,
			ioctl.Handle(abi.MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE, handle)))
	}
	r.pages = append(r.pages, mapping)
	return mapping.Base(), id, nil
}

// take returns a BlueFlame register if one can be had, or else the shared one.
func (r *registers) take() register {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.free) == 0 && r.size != 0 && r.allocated < blueFlameBudget {
		r.addBlueFlamePage()
	}
	if len(r.free) == 0 {
		return r.shared
	}
	taken := r.free[0]
	r.free = r.free[1:]
	return taken
}

// addBlueFlamePage adds nothing if the adapter has no page left, which costs
// only latency.
func (r *registers) addBlueFlamePage() {
	page, id, err := r.mapPage(abi.MLX5_IB_UAPI_UAR_ALLOC_TYPE_BF)
	if err != nil {
		return
	}
	for uar := range uintptr(r.uarsPerPage) {
		for i := range uintptr(blueFlamePerUAR) {
			address := unsafe.Add(page, uar*uarSize+uarSendDoorbell+i*r.size)
			r.free = append(r.free, register{uar: id + uint32(uar), address: address, half: r.size / 2})
			r.allocated++
		}
	}
}

func (r *registers) give(back register) {
	if back.half == 0 {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.free = append(r.free, back)
}

// close keeps the mappings listed: a queue reaches them through its context,
// and so their addresses stay valid.
func (r *registers) close() (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, page := range r.pages {
		err = errors.Join(err, page.Release())
	}
	return err
}
