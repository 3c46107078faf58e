package rdmanl

import (
	"net/netip"

	"github.com/mdlayher/netlink"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// Resources counts a device's objects by kind, as `rdma resource` does. The
// kinds are "pd", "cq", "qp", "cm_id", "mr", "ctx" and "srq".
func (c *Conn) Resources(device uint32) (map[string]uint64, error) {
	summary, err := get(c, deviceRequest(abi.RDMA_NLDEV_CMD_RES_GET, 0, device), readSummary)
	return summary, c.failOn(device, "count resources", err)
}

func readSummary(a attributes) map[string]uint64 {
	return counts(a, abi.RDMA_NLDEV_ATTR_RES_SUMMARY, abi.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY,
		abi.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME, abi.RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR)
}

// resource is how the kernel dumps one kind of object.
type resource[T any] struct {
	what                  string
	command, table, entry uint16
	read                  func(attributes) T
}

func (r resource[T]) readAll(a attributes) []T { return table(a, r.table, r.entry, r.read) }

func (r resource[T]) list(c *Conn, device uint32) ([]T, error) {
	all, err := list(c, deviceRequest(r.command, netlink.Dump, device), r.readAll)
	return all, c.failOn(device, "list "+r.what, err)
}

// Owner is who made an object: a process or a kernel module. Both fields are
// zero for a process outside the caller's PID namespace.
type Owner struct {
	PID    int // of the thread that made it, which /proc/PID/status maps to a process
	Module string
}

func readOwner(a attributes) Owner {
	return Owner{PID: int(a.u32(abi.RDMA_NLDEV_ATTR_RES_PID)), Module: a.text(abi.RDMA_NLDEV_ATTR_RES_KERN_NAME)}
}

// Context is one opening of a device by a process.
type Context struct {
	ID uint32
	Owner
}

var contexts = resource[Context]{
	"contexts", abi.RDMA_NLDEV_CMD_RES_CTX_GET, abi.RDMA_NLDEV_ATTR_RES_CTX, abi.RDMA_NLDEV_ATTR_RES_CTX_ENTRY,
	func(a attributes) Context {
		return Context{ID: a.u32(abi.RDMA_NLDEV_ATTR_RES_CTXN), Owner: readOwner(a)}
	},
}

// Contexts lists the openings of a device.
func (c *Conn) Contexts(device uint32) ([]Context, error) { return contexts.list(c, device) }

// PD is a protection domain. Its keys are zero without CAP_NET_ADMIN.
type PD struct {
	ID, Context      uint32
	Users            uint64
	LocalDMAKey      uint32
	UnsafeGlobalRKey uint32
	Owner
}

var pds = resource[PD]{
	"protection domains", abi.RDMA_NLDEV_CMD_RES_PD_GET, abi.RDMA_NLDEV_ATTR_RES_PD, abi.RDMA_NLDEV_ATTR_RES_PD_ENTRY,
	func(a attributes) PD {
		return PD{
			ID:               a.u32(abi.RDMA_NLDEV_ATTR_RES_PDN),
			Context:          a.u32(abi.RDMA_NLDEV_ATTR_RES_CTXN),
			Users:            a.u64(abi.RDMA_NLDEV_ATTR_RES_USECNT),
			LocalDMAKey:      a.u32(abi.RDMA_NLDEV_ATTR_RES_LOCAL_DMA_LKEY),
			UnsafeGlobalRKey: a.u32(abi.RDMA_NLDEV_ATTR_RES_UNSAFE_GLOBAL_RKEY),
			Owner:            readOwner(a),
		}
	},
}

// PDs lists the protection domains of a device.
func (c *Conn) PDs(device uint32) ([]PD, error) { return pds.list(c, device) }

// MR is a memory region. Its keys are zero without CAP_NET_ADMIN.
type MR struct {
	ID, PD     uint32
	LKey, RKey uint32
	Length     uint64
	Owner
}

var mrs = resource[MR]{
	"memory regions", abi.RDMA_NLDEV_CMD_RES_MR_GET, abi.RDMA_NLDEV_ATTR_RES_MR, abi.RDMA_NLDEV_ATTR_RES_MR_ENTRY,
	func(a attributes) MR {
		return MR{
			ID:     a.u32(abi.RDMA_NLDEV_ATTR_RES_MRN),
			PD:     a.u32(abi.RDMA_NLDEV_ATTR_RES_PDN),
			LKey:   a.u32(abi.RDMA_NLDEV_ATTR_RES_LKEY),
			RKey:   a.u32(abi.RDMA_NLDEV_ATTR_RES_RKEY),
			Length: a.u64(abi.RDMA_NLDEV_ATTR_RES_MRLEN),
			Owner:  readOwner(a),
		}
	},
}

// MRs lists the memory regions of a device.
func (c *Conn) MRs(device uint32) ([]MR, error) { return mrs.list(c, device) }

// CQ is a completion queue.
type CQ struct {
	ID, Context        uint32
	Depth              int
	Users              uint64
	PollContext        PollContext // meaningful only if a module owns the queue
	AdaptiveModeration bool
	Owner
}

var cqs = resource[CQ]{
	"completion queues", abi.RDMA_NLDEV_CMD_RES_CQ_GET, abi.RDMA_NLDEV_ATTR_RES_CQ, abi.RDMA_NLDEV_ATTR_RES_CQ_ENTRY,
	func(a attributes) CQ {
		return CQ{
			ID:                 a.u32(abi.RDMA_NLDEV_ATTR_RES_CQN),
			Context:            a.u32(abi.RDMA_NLDEV_ATTR_RES_CTXN),
			Depth:              int(a.u32(abi.RDMA_NLDEV_ATTR_RES_CQE)),
			Users:              a.u64(abi.RDMA_NLDEV_ATTR_RES_USECNT),
			PollContext:        PollContext(a.u8(abi.RDMA_NLDEV_ATTR_RES_POLL_CTX)),
			AdaptiveModeration: a.flag(abi.RDMA_NLDEV_ATTR_DEV_DIM),
			Owner:              readOwner(a),
		}
	},
}

// CQs lists the completion queues of a device.
func (c *Conn) CQs(device uint32) ([]CQ, error) { return cqs.list(c, device) }

// QP is a queue pair.
type QP struct {
	Num, RemoteNum   uint32
	PD               uint32
	Port             int // zero until the queue pair has one
	Type             QPType
	State            QPState
	Migration        MigrationState
	SendPSN, RecvPSN uint32
	Owner
}

var qps = resource[QP]{
	"queue pairs", abi.RDMA_NLDEV_CMD_RES_QP_GET, abi.RDMA_NLDEV_ATTR_RES_QP, abi.RDMA_NLDEV_ATTR_RES_QP_ENTRY,
	func(a attributes) QP {
		return QP{
			Num:       a.u32(abi.RDMA_NLDEV_ATTR_RES_LQPN),
			RemoteNum: a.u32(abi.RDMA_NLDEV_ATTR_RES_RQPN),
			PD:        a.u32(abi.RDMA_NLDEV_ATTR_RES_PDN),
			Port:      int(a.u32(abi.RDMA_NLDEV_ATTR_PORT_INDEX)),
			Type:      QPType(a.u8(abi.RDMA_NLDEV_ATTR_RES_TYPE)),
			State:     QPState(a.u8(abi.RDMA_NLDEV_ATTR_RES_STATE)),
			Migration: MigrationState(a.u8(abi.RDMA_NLDEV_ATTR_RES_PATH_MIG_STATE)),
			SendPSN:   a.u32(abi.RDMA_NLDEV_ATTR_RES_SQ_PSN),
			RecvPSN:   a.u32(abi.RDMA_NLDEV_ATTR_RES_RQ_PSN),
			Owner:     readOwner(a),
		}
	},
}

// QPs lists the queue pairs of a device.
func (c *Conn) QPs(device uint32) ([]QP, error) { return qps.list(c, device) }

// QPRange is the queue pair numbers from First to Last, both included.
type QPRange struct{ First, Last uint32 }

func readQPRanges(a attributes) []QPRange {
	return table(a, abi.RDMA_NLDEV_ATTR_RES_QP, abi.RDMA_NLDEV_ATTR_RES_QP_ENTRY, func(a attributes) QPRange {
		if a.has(abi.RDMA_NLDEV_ATTR_RES_LQPN) {
			only := a.u32(abi.RDMA_NLDEV_ATTR_RES_LQPN)
			return QPRange{only, only}
		}
		return QPRange{a.u32(abi.RDMA_NLDEV_ATTR_MIN_RANGE), a.u32(abi.RDMA_NLDEV_ATTR_MAX_RANGE)}
	})
}

// SRQ is a shared receive queue.
type SRQ struct {
	ID, PD uint32
	CQ     uint32 // only for the XRC and tag-matching types
	Type   SRQType
	QPs    []QPRange // the queue pairs that receive from it
	Owner
}

var srqs = resource[SRQ]{
	"shared receive queues", abi.RDMA_NLDEV_CMD_RES_SRQ_GET, abi.RDMA_NLDEV_ATTR_RES_SRQ, abi.RDMA_NLDEV_ATTR_RES_SRQ_ENTRY,
	func(a attributes) SRQ {
		return SRQ{
			ID:    a.u32(abi.RDMA_NLDEV_ATTR_RES_SRQN),
			PD:    a.u32(abi.RDMA_NLDEV_ATTR_RES_PDN),
			CQ:    a.u32(abi.RDMA_NLDEV_ATTR_RES_CQN),
			Type:  SRQType(a.u8(abi.RDMA_NLDEV_ATTR_RES_TYPE)),
			QPs:   readQPRanges(a),
			Owner: readOwner(a),
		}
	},
}

// SRQs lists the shared receive queues of a device.
func (c *Conn) SRQs(device uint32) ([]SRQ, error) { return srqs.list(c, device) }

// CMID is an identifier of the connection manager: a listener or a connection.
type CMID struct {
	ID            uint32
	Port          int
	QPNum         uint32 // zero until it has a queue pair
	QPType        QPType
	PortSpace     uint32 // the kernel's RDMA_PS_* number
	State         CMState
	Local, Remote netip.AddrPort // zero if unset, or not an IP address
	Owner
}

var cmIDs = resource[CMID]{
	"connection identifiers", abi.RDMA_NLDEV_CMD_RES_CM_ID_GET, abi.RDMA_NLDEV_ATTR_RES_CM_ID, abi.RDMA_NLDEV_ATTR_RES_CM_ID_ENTRY,
	func(a attributes) CMID {
		return CMID{
			ID:        a.u32(abi.RDMA_NLDEV_ATTR_RES_CM_IDN),
			Port:      int(a.u32(abi.RDMA_NLDEV_ATTR_PORT_INDEX)),
			QPNum:     a.u32(abi.RDMA_NLDEV_ATTR_RES_LQPN),
			QPType:    QPType(a.u8(abi.RDMA_NLDEV_ATTR_RES_TYPE)),
			PortSpace: a.u32(abi.RDMA_NLDEV_ATTR_RES_PS),
			State:     CMState(a.u8(abi.RDMA_NLDEV_ATTR_RES_STATE)),
			Local:     a.socketAddress(abi.RDMA_NLDEV_ATTR_RES_SRC_ADDR),
			Remote:    a.socketAddress(abi.RDMA_NLDEV_ATTR_RES_DST_ADDR),
			Owner:     readOwner(a),
		}
	},
}

// CMIDs lists the listeners and connections on a device.
func (c *Conn) CMIDs(device uint32) ([]CMID, error) { return cmIDs.list(c, device) }

// socketAddressSize is that of Linux's sockaddr_storage.
const socketAddressSize = 128

func (a attributes) socketAddress(kind uint16) netip.AddrPort {
	return abi.DecodeSockaddr(abi.Sockaddr(a.sized(kind, socketAddressSize)))
}
