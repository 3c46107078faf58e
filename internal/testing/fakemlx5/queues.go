package fakemlx5

import (
	"encoding/binary"
	"math/bits"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// The sizes of what an adapter reads and writes.
const (
	BlockSize   = 64
	SegmentSize = 16
	EntrySize   = 64
	recordSize  = 8
	noIndex     = 1<<24 - 1
)

// Record is a doorbell record.
type Record []byte

// Word returns the first or second half.
func (r Record) Word(i int) uint32 { return binary.BigEndian.Uint32(r[4*i:]) }

// QP is the memory of a queue pair.
type QP struct {
	Num uint32
	// sendIndex and recvIndex go in completions: the user index, or in version
	// 0 the number of the SRQ that a receive came from.
	sendIndex, recvIndex uint32
	RecvRing, SendRing   []byte
	Record               Record
	UAR                  []byte
}

// SRQ is the memory of a shared receive queue.
type SRQ struct {
	Ring   []byte
	Stride int
	Record Record
}

// CQ is the memory of a completion queue.
type CQ struct {
	Ring   []byte
	Record Record
	UAR    []byte
	// Produced counts the entries that have been written.
	Produced uint32

	entries uint32
	channel *file
	cookie  uint64
	events  uint32
}

func roundUp(n uint32) uint32 { return 1 << bits.Len32(n-1) }

func (k *Kernel) createCQ(c *command) error {
	request := get[abi.Mlx5IbCreateCq](c, driverIn)
	var uar []byte
	if c.attrs[abi.MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX] != nil {
		uar = k.uar(get[uint32](c, abi.MLX5_IB_ATTR_CREATE_CQ_UAR_INDEX))
	} else if request.Flags&abi.MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX != 0 {
		uar = k.uar(uint32(request.UarPageIndex))
	}
	if uar == nil || request.CqeSize != EntrySize {
		return syscall.EINVAL
	}
	entries := roundUp(get[uint32](c, abi.UVERBS_ATTR_CREATE_CQ_CQE) + 1)
	handle := uint32(len(k.CQs))
	k.CQs = append(k.CQs, &CQ{
		Ring: memoryAt(request.BufAddr, int(entries)*EntrySize), Record: memoryAt(request.DbAddr, recordSize), UAR: uar, entries: entries,
		channel: k.files[get[uint32](c, abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL)-firstFd], cookie: get[uint64](c, abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE),
	})
	c.give(abi.UVERBS_ATTR_CREATE_CQ_HANDLE, handle)
	put(c, abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, entries-1)
	put(c, driverOut, abi.Mlx5IbCreateCqResp{Cqn: 0x567890 + handle})
	request.BufAddr, request.DbAddr = 0, 0
	c.show(driverIn, request)
	c.hide(abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE, abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, abi.UVERBS_ATTR_CREATE_CQ_EVENT_FD)
	return nil
}

func (k *Kernel) createQP(c *command) error {
	request := get[abi.Mlx5IbCreateQp](c, driverIn)
	uar := k.uar(request.BfregIndex)
	if uar == nil || request.Flags&abi.MLX5_QP_FLAG_UAR_PAGE_INDEX == 0 || bits.OnesCount32(request.SqWqeCount) != 1 ||
		request.Uidx > noIndex || (request.Uidx == noIndex) != k.shape.CQEVersion0 {
		return syscall.EINVAL
	}
	recvSize := int(request.RqWqeCount << request.RqWqeShift)
	rings := memoryAt(request.BufAddr, recvSize+int(request.SqWqeCount)*BlockSize)
	handle := uint32(len(k.QPs))
	qp := &QP{
		Num:      0xabc000 + handle,
		RecvRing: rings[:recvSize], SendRing: rings[recvSize:], Record: memoryAt(request.DbAddr, recordSize), UAR: uar,
	}
	if !k.shape.CQEVersion0 {
		qp.sendIndex, qp.recvIndex = request.Uidx, request.Uidx
	} else if c.attrs[abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE] != nil {
		qp.recvIndex = firstSRQNum + get[uint32](c, abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE)
	}
	k.QPs = append(k.QPs, qp)
	c.give(abi.UVERBS_ATTR_CREATE_QP_HANDLE, handle)
	put(c, abi.UVERBS_ATTR_CREATE_QP_RESP_CAP, get[abi.IbUverbsQpCap](c, abi.UVERBS_ATTR_CREATE_QP_CAP))
	put(c, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, qp.Num)
	response := abi.Mlx5IbCreateQpResp{BfregIndex: 1 << 31}
	if request.EceOptions != 0 {
		response.EceOptions = eceOptions
	}
	put(c, driverOut, response)
	request.BufAddr, request.DbAddr, request.Uidx = 0, 0, 0
	c.show(driverIn, request)
	// The kernel takes the rings' sizes from the driver's payload.
	c.hide(abi.UVERBS_ATTR_CREATE_QP_CAP, abi.UVERBS_ATTR_CREATE_QP_USER_HANDLE, abi.UVERBS_ATTR_CREATE_QP_EVENT_FD)
	return nil
}

const firstSRQNum = 0x900

func (k *Kernel) createSRQ(c *command) {
	request := get[abi.Mlx5IbCreateSrq](c, driverIn)
	length := roundUp(get[uint32](c, abi.UVERBS_ATTR_CREATE_SRQ_MAX_WR) + 1)
	sges := get[uint32](c, abi.UVERBS_ATTR_CREATE_SRQ_MAX_SGE)
	stride := int(roundUp(max(sges, 1)+1)) * SegmentSize
	handle := uint32(len(k.SRQs))
	k.SRQs = append(k.SRQs, &SRQ{Ring: memoryAt(request.BufAddr, int(length)*stride), Stride: stride, Record: memoryAt(request.DbAddr, recordSize/2)})
	c.give(abi.UVERBS_ATTR_CREATE_SRQ_HANDLE, handle)
	put(c, abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, length-1)
	put(c, abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, sges)
	put(c, driverOut, abi.Mlx5IbCreateSrqResp{Srqn: firstSRQNum + handle})
	request.BufAddr, request.DbAddr = 0, 0
	c.show(driverIn, request)
	// libmlx5 doubles the ring, to park entries that wait for on-demand paging.
	c.hide(abi.UVERBS_ATTR_CREATE_SRQ_MAX_WR, abi.UVERBS_ATTR_CREATE_SRQ_USER_HANDLE, abi.UVERBS_ATTR_CREATE_SRQ_EVENT_FD)
}
