//go:build linux

package differential

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/internal/testing/must"
	"github.com/verbena-rdma/verbena/ioctl"
)

const (
	page     = 4096
	ringSize = 8 << 20
	// The driver takes a user index as it is, and the card is strict only with our provider's.
	userIndex = 1
)

// The card claims XRC for Linux 6.1's sake, and has a network interface with flow steering.
const cardOnlyCapabilities = abi.IB_UVERBS_DEVICE_XRC | abi.IB_UVERBS_DEVICE_RAW_IP_CSUM | 1<<29

// commandWalk sends commands to one context. It rings no doorbell, so all its
// queues can lie in the same memory.
type commandWalk struct {
	*log
	channel         *ioctl.Channel
	rings, readOnly []byte
	uar             uint32
	handles         map[uint16][]uint32 // by kind of object
	qps             map[uint32]*qpModel
}

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

func walkCommands(l *log) {
	file, err := sys.Current().Open("/dev/infiniband/uverbs0")
	must.OK(l, err)
	w := &commandWalk{log: l, channel: ioctl.New(file, abi.RDMA_DRIVER_MLX5), handles: map[uint16][]uint32{}, qps: map[uint32]*qpModel{}}
	w.rings, err = sys.Current().MapAnonymous(ringSize + page)
	must.OK(l, err)
	w.readOnly, err = unix.Mmap(-1, 0, page, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must.OK(l, err)
	defer func() { must.OK(l, errors.Join(file.Close(), sys.Current().Unmap(w.rings), unix.Munmap(w.readOnly))) }()

	w.allocPD()
	for !w.getContext() {
	}
	for w.uar == 0 {
		w.allocUAR()
	}
	steps := []func(){
		func() { w.getContext() }, w.allocUAR, w.queryDevice, w.queryPort, w.queryGID, w.queryGIDTable,
		w.allocPD, w.register, w.register, w.allocWindow, w.createAH, w.createAH, w.createCQ, w.createCQ, w.createSRQ, w.modifySRQ, w.querySRQ,
		w.createQP, w.createQP, w.createQP, w.queryQP, w.queryQP, w.queryQP, w.queryQP, w.changeGroup, w.changeGroup,
	}
	steps = slices.Concat(steps, slices.Repeat([]func(){w.destroy}, 5), slices.Repeat([]func(){w.modifyQP}, 16))
	for len(l.entries) < episode {
		switch {
		case len(w.handles[abi.UVERBS_OBJECT_PD]) == 0:
			w.allocPD()
		case len(w.handles[abi.UVERBS_OBJECT_CQ]) == 0:
			w.createCQ()
		case len(w.handles[abi.UVERBS_OBJECT_SRQ]) == 0:
			w.createSRQ()
		case len(w.handles[abi.UVERBS_OBJECT_QP]) == 0:
			w.createQP()
		default:
			oneOf(l, steps...)()
		}
	}
}

// handle names an object of a kind, or else one of another kind or of none.
func (w *commandWalk) handle(kind uint16) uint32 {
	if live := w.handles[kind]; len(live) > 0 && !w.misuses() {
		return oneOf(w.log, live[max(0, len(live)-4):]...)
	}
	w.spoiled = true
	return oneOf(w.log, w.Uint32N(30), w.Uint32N(200), math.MaxUint32)
}

func (w *commandWalk) made(kind uint16, call string, arguments any, err error, handle uint32, results ...any) bool {
	if err == nil {
		w.handles[kind] = append(w.handles[kind], handle)
	}
	return w.record(call, arguments, err, append(results, handle)...)
}

// call now and then leaves the first attribute out, repeats it, or adds one that no kernel knows.
func (w *commandWalk) call(object, method uint16, attrs ...ioctl.Attr) error {
	const unknown = 0x7f
	switch w.form = usually(w.log, "", "missing", "repeated", "unknown", "unknown and optional"); w.form {
	case "missing":
		attrs = attrs[1:]
	case "repeated":
		attrs = append(attrs, attrs[0])
	case "unknown":
		attrs = append(attrs, ioctl.Const(unknown, 0))
	case "unknown and optional":
		attrs = append(attrs, ioctl.Const(unknown, 0).Optional())
	}
	return w.channel.Call(object, method, attrs...)
}

// invoke now and then cuts the request short.
func invoke[Request, Response any](w *commandWalk, command uint32, request Request, response *Response, driver ioctl.Payload) error {
	in := abi.Bytes(&request)
	if w.form = usually(w.log, "", "short"); w.form != "" {
		in = in[:len(in)-4]
	}
	return w.channel.Invoke(command, ioctl.Payload{In: in, Out: abi.Bytes(response)}, driver)
}

func room(bytes int) ioctl.Payload { return ioctl.Payload{Out: make([]byte, bytes)} }

func (w *commandWalk) getContext() bool {
	request := abi.Mlx5IbAllocUcontextReqV2{
		TotalNumBfregs: 2, NumLowLatencyBfregs: usually[uint32](w.log, 0, 2), CompMask: usually[uint32](w.log, 0, 1), MaxCqeVersion: 1,
		LibCaps: abi.MLX5_LIB_CAP_4K_UAR | abi.MLX5_LIB_CAP_DYN_UAR,
	}
	var r abi.Mlx5IbAllocUcontextResp
	err := w.channel.Call(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT, ioctl.DriverIn(abi.Bytes(&request)), ioctl.DriverOut(abi.Bytes(&r)))
	return w.record("GET_CONTEXT", request, err, r.QpTabSize, r.BfRegSize, r.CacheLineSize, r.MaxSqDescSz, r.MaxRqDescSz, r.MaxSendWqebb,
		r.MaxRecvWr, r.MaxSrqRecvWr, r.NumPorts, r.CqeVersion, r.CmdsSuppUhw, r.LogUarSize, r.NumUarsPerPage)
}

func (w *commandWalk) allocUAR() {
	var handle, id, length uint32
	var offset uint64
	kind := usually(w.log, w.Uint64N(2), 2)
	err := w.call(abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC,
		ioctl.Const(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE, kind), ioctl.NewHandle(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, &handle),
		ioctl.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, abi.Bytes(&offset)),
		ioctl.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, abi.Bytes(&length)),
		ioctl.Out(abi.MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, abi.Bytes(&id)))
	if w.made(abi.MLX5_IB_OBJECT_UAR, "UAR_ALLOC", kind, err, handle, length) && w.uar == 0 {
		w.uar = id
	}
}

func (w *commandWalk) queryDevice() {
	var r abi.IbUverbsQueryDeviceResp
	err := invoke(w, abi.IB_USER_VERBS_CMD_QUERY_DEVICE, abi.IbUverbsQueryDevice{}, &r, ioctl.Payload{})
	r.FwVer, r.NodeGuid, r.SysImageGuid, r.VendorPartId = 0, 0, 0, 0
	r.DeviceCapFlags &^= cardOnlyCapabilities
	w.record("QUERY_DEVICE", nil, err, r)
}

func (w *commandWalk) port() uint8 { return usually[uint8](w.log, 1, 0, 2) }

func (w *commandWalk) queryPort() {
	var r abi.IbUverbsQueryPortRespEx
	port := w.port()
	err := w.call(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT,
		ioctl.Const(abi.UVERBS_ATTR_QUERY_PORT_PORT_NUM, uint64(port)), ioctl.Out(abi.UVERBS_ATTR_QUERY_PORT_RESP, abi.Bytes(&r)))
	w.record("QUERY_PORT", port, err, r)
}

// comparableGID leaves out what follows from the interface.
func comparableGID(e abi.IbUverbsGidEntry) abi.IbUverbsGidEntry {
	const linkLocal = 2
	if e.NetdevIfindex = min(e.NetdevIfindex, 1); e.GidIndex < linkLocal {
		e.Gid[1] = 0
	}
	return e
}

func (w *commandWalk) queryGID() {
	var r abi.IbUverbsGidEntry
	port, index, flags := w.port(), usually(w.log, w.Uint64N(6), 6, 254, 255, 1000), usually[uint32](w.log, 0, 1)
	err := w.call(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_ENTRY,
		ioctl.Const(abi.UVERBS_ATTR_QUERY_GID_ENTRY_PORT, uint64(port)), ioctl.Const(abi.UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, index),
		ioctl.Uint32(abi.UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, flags), ioctl.Out(abi.UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, abi.Bytes(&r)))
	w.record("QUERY_GID_ENTRY", []any{port, index, flags}, err, comparableGID(r))
}

func (w *commandWalk) queryGIDTable() {
	var table [8]abi.IbUverbsGidEntry
	var count uint64
	size := uint64(unsafe.Sizeof(table[0]))
	room := usually(w.log, 8*size, 5*size, 8*size-1)
	size = usually(w.log, size, 0)
	err := w.call(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_TABLE, ioctl.Const(abi.UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, size),
		ioctl.Out(abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, abi.Bytes(&table)[:room]),
		ioctl.Out(abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, abi.Bytes(&count)))
	for i := range table {
		table[i] = comparableGID(table[i])
	}
	w.record("QUERY_GID_TABLE", []any{size, room}, err, table[:count])
}

func (w *commandWalk) allocPD() {
	var handle uint32
	driver := usually(w.log, 4, 0)
	err := invoke(w, abi.IB_USER_VERBS_CMD_ALLOC_PD, abi.IbUverbsAllocPd{}, &handle, room(driver))
	w.made(abi.UVERBS_OBJECT_PD, "ALLOC_PD", driver, err, handle)
}

// memory returns the name and address of some, which is usually good for a ring.
func (w *commandWalk) memory() (string, uint64) {
	name := usually(w.log, "rings", "read-only", "unmapped")
	return name, map[string]uint64{"rings": addressOf(w.rings), "read-only": addressOf(w.readOnly), "unmapped": 16 * page}[name]
}

func (w *commandWalk) register() {
	name, start := w.memory()
	offset, length := w.Uint64N(page/2), usually(w.log, 1+w.Uint64N(page/2), 0, math.MaxUint64-page)
	switch {
	case length == 0:
		offset = 0 // elsewhere in a page, Linux 6.12 refuses it with a warning of its own
	case name == "rings" && length < page:
		length <<= w.IntN(12)
	}
	skew := usually(w.log, oneOf[uint64](w.log, 0, 1<<40), 8)
	access := usually(w.log, w.Uint32N(32)|w.Uint32N(2), 1|1<<w.IntN(32))
	request := abi.IbUverbsRegMr{Start: start + offset, Length: length, HcaVa: start + offset + skew, PdHandle: w.handle(abi.UVERBS_OBJECT_PD), AccessFlags: access}
	var r abi.IbUverbsRegMrResp
	err := invoke(w, abi.IB_USER_VERBS_CMD_REG_MR, request, &r, ioctl.Payload{})
	w.made(abi.UVERBS_OBJECT_MR, "REG_MR", fmt.Sprintf("%s+%d, %d bytes, skew %d, PD %d, access %#x", name, offset, length, skew, request.PdHandle, access),
		err, r.MrHandle, r.Lkey == r.Rkey)
}

func (w *commandWalk) allocWindow() {
	request := abi.IbUverbsAllocMw{PdHandle: w.handle(abi.UVERBS_OBJECT_PD), MwType: usually(w.log, oneOf[uint8](w.log, 1, 2), 0, 3)}
	driver := abi.Mlx5IbAllocMw{CompMask: usually[uint32](w.log, 0, 1)}
	var r abi.IbUverbsAllocMwResp
	err := invoke(w, abi.IB_USER_VERBS_CMD_ALLOC_MW, request, &r, ioctl.Payload{In: abi.Bytes(&driver)})
	w.made(abi.UVERBS_OBJECT_MW, "ALLOC_MW", []any{request, driver}, err, r.MwHandle)
}

func (w *commandWalk) createAH() {
	to := w.destination()
	request := abi.IbUverbsCreateAh{PdHandle: w.handle(abi.UVERBS_OBJECT_PD), Attr: abi.IbUverbsAhAttr{
		Grh: abi.IbUverbsGlobalRoute{Dgid: to.Dgid, FlowLabel: to.FlowLabel, SgidIndex: to.SgidIndex, HopLimit: to.HopLimit, TrafficClass: to.TrafficClass},
		Sl:  to.Sl, StaticRate: to.StaticRate, IsGlobal: to.IsGlobal, PortNum: to.PortNum,
	}}
	var handle uint32
	driver := usually(w.log, 16, 0)
	err := invoke(w, abi.IB_USER_VERBS_CMD_CREATE_AH, request, &handle, room(driver))
	w.made(abi.UVERBS_OBJECT_AH, "CREATE_AH", []any{request, driver}, err, handle)
}

// destructors have the method of each kind of object, its attributes, and the size of its response.
var destructors = []struct {
	name                           string
	kind, method, handle, response uint16
	size                           int
}{
	{"PD", abi.UVERBS_OBJECT_PD, abi.UVERBS_METHOD_PD_DESTROY, abi.UVERBS_ATTR_DESTROY_PD_HANDLE, 0, 0},
	{"MR", abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_MR_DESTROY, abi.UVERBS_ATTR_DESTROY_MR_HANDLE, 0, 0},
	{"MW", abi.UVERBS_OBJECT_MW, abi.UVERBS_METHOD_MW_DESTROY, abi.UVERBS_ATTR_DESTROY_MW_HANDLE, 0, 0},
	{"AH", abi.UVERBS_OBJECT_AH, abi.UVERBS_METHOD_AH_DESTROY, abi.UVERBS_ATTR_DESTROY_AH_HANDLE, 0, 0},
	{"UAR", abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_DESTROY, abi.MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE, 0, 0},
	{"CQ", abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_DESTROY, abi.UVERBS_ATTR_DESTROY_CQ_HANDLE, abi.UVERBS_ATTR_DESTROY_CQ_RESP, 8},
	{"QP", abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_DESTROY, abi.UVERBS_ATTR_DESTROY_QP_HANDLE, abi.UVERBS_ATTR_DESTROY_QP_RESP, 4},
	{"SRQ", abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_DESTROY, abi.UVERBS_ATTR_DESTROY_SRQ_HANDLE, abi.UVERBS_ATTR_DESTROY_SRQ_RESP, 4},
}

func (w *commandWalk) destroy() {
	d := oneOf(w.log, destructors...)
	handle, response := w.handle(d.kind), make([]byte, d.size)
	if d.kind == abi.MLX5_IB_OBJECT_UAR && handle == 0 {
		return // the queues use the first, and only firmware could object to its end
	}
	err := w.call(d.kind, d.method, ioctl.Handle(d.handle, handle), ioctl.Out(d.response, response))
	if w.record(d.name+"_DESTROY", handle, err, response) {
		w.handles[d.kind] = slices.DeleteFunc(w.handles[d.kind], func(h uint32) bool { return h == handle })
		delete(w.qps, handle)
	}
}
