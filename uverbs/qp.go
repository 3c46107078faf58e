package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/ioctl"
)

// QPType is the transport of a queue pair.
type QPType uint8

const (
	// RC is a reliable connection, with every operation.
	RC = QPType(provider.RC)
	// UC is an unreliable connection, with sends and writes.
	UC = QPType(provider.UC)
	// UD is unreliable datagrams of at most one MTU, to and from many peers.
	UD = QPType(provider.UD)
)

func (t QPType) String() string { return nameOf([]string{RC: "RC", UC: "UC", UD: "UD"}, "type", t) }

var kernelQPTypes = [...]uint64{RC: abi.IB_UVERBS_QPT_RC, UC: abi.IB_UVERBS_QPT_UC, UD: abi.IB_UVERBS_QPT_UD}

const defaultWorkDepth = 64

// QPConfig describes a queue pair. Only SendCQ must be set.
type QPConfig struct {
	Type QPType
	// SendCQ takes the completions of sends, and RecvCQ, which defaults to it,
	// those of receives.
	SendCQ, RecvCQ *CQ
	// SRQ, if set, stands in for the queue pair's own receive queue.
	SRQ *SRQ
	// SendDepth and RecvDepth are the requests that fit; the default is 64.
	SendDepth, RecvDepth int
	// SendSGEs and RecvSGEs are the longest lists of one request; the default is 1.
	SendSGEs, RecvSGEs int
	// MaxInline is the longest Inline of one send.
	MaxInline int
	// SignalAll makes every send complete as if it were Signaled.
	SignalAll bool
}

// QP is a queue pair. Posting, and a move to StateReset, belong to the owner of
// its completion queues. The other methods are safe from any goroutine.
type QP struct {
	rings provider.QP
	object
	pd     *PD
	config QPConfig
	num    uint32

	// Guarded by mu.
	state QPState // as last set; the device moves to StateError by itself
	local *localEnd
	bell  doorbell
	ece   ECE
	// proposed are the options of ECE for the next Modify.
	proposed uint32
}

// CreateQP makes a queue pair in StateReset. Connect it with Init and Connect,
// or let package rdmacm make it.
func (pd *PD) CreateQP(config QPConfig) (*QP, error) {
	const op = "create queue pair"
	if config.SendCQ == nil {
		return nil, pd.device.fail(op, invalid("SendCQ is nil"))
	}
	config.RecvCQ = cmp.Or(config.RecvCQ, config.SendCQ)
	queues := []*object{&config.SendCQ.object, &config.RecvCQ.object}
	config.SendDepth, config.SendSGEs = cmp.Or(config.SendDepth, defaultWorkDepth), cmp.Or(config.SendSGEs, 1)
	config.RecvDepth, config.RecvSGEs = cmp.Or(config.RecvDepth, defaultWorkDepth), cmp.Or(config.RecvSGEs, 1)
	if config.SRQ != nil {
		queues = append(queues, &config.SRQ.object)
		config.RecvDepth, config.RecvSGEs = 0, 0
	}
	qp := &QP{pd: pd, config: config}
	qp.object = pd.child(kindQP, qp, queues...)
	if err := qp.create(op, qp.build); err != nil {
		return nil, err
	}
	return qp, nil
}

func (qp *QP) build() (err error) {
	c, attr := &qp.config, &qp.device.attr
	// A card's provider lays the rings out, and knows their limits better.
	depth, recvSGEs := math.MaxInt32, math.MaxInt32
	if qp.device.isSoftware() {
		depth, recvSGEs = attr.MaxQPWR, attr.MaxSGE
	}
	if err := cmp.Or(checkRanges(limit{"Type", int(c.Type), 0, int(UD)}), checkSizes(
		limit{"SendDepth", c.SendDepth, 0, depth}, limit{"RecvDepth", c.RecvDepth, 0, depth},
		limit{"SendSGEs", c.SendSGEs, 0, attr.MaxSGE}, limit{"RecvSGEs", c.RecvSGEs, 0, recvSGEs},
		limit{"MaxInline", c.MaxInline, 0, math.MaxUint16},
	)); err != nil {
		return err
	}
	spec := provider.QPSpec{
		Transport: provider.Transport(c.Type), SendCQ: c.SendCQ.ring, RecvCQ: c.RecvCQ.ring, SignalAll: c.SignalAll, Kernel: (*qpKernel)(qp),
		Caps: provider.Caps{SendDepth: c.SendDepth, RecvDepth: c.RecvDepth, SendSGEs: c.SendSGEs, RecvSGEs: c.RecvSGEs, MaxInline: c.MaxInline},
	}
	port, err := qp.device.knownPort(1, forever) // all ports have the same longest message
	if err != nil {
		return err
	}
	spec.Caps.MaxMessage = port.MaxMessage
	if c.SRQ != nil {
		spec.SRQ = c.SRQ.ring
	}
	if qp.rings, err = qp.device.provider.CreateQP(spec, qp.createCommand); err != nil {
		// It is the one size that no attribute of the device bounds.
		if c.MaxInline > 0 && errors.Is(err, syscall.EINVAL) {
			return fmt.Errorf("%w: try a MaxInline below %d (%w)", ErrTooLarge, c.MaxInline, err)
		}
		return err
	}
	caps := qp.rings.Caps()
	c.SendDepth, c.RecvDepth, c.SendSGEs, c.RecvSGEs, c.MaxInline = caps.SendDepth, caps.RecvDepth, caps.SendSGEs, caps.RecvSGEs, caps.MaxInline
	qp.setGates(nil)
	qp.readECE()
	return nil
}

func (qp *QP) createCommand(want provider.Caps, in, out []byte) (uint32, provider.Caps, error) {
	c, d := &qp.config, qp.device
	caps := abi.IbUverbsQpCap{
		MaxSendWr: uint32(want.SendDepth), MaxRecvWr: uint32(want.RecvDepth),
		MaxSendSge: uint32(want.SendSGEs), MaxRecvSge: uint32(want.RecvSGEs), MaxInlineData: uint32(want.MaxInline),
	}
	var srq, flags ioctl.Attr
	if c.SRQ != nil {
		srq = ioctl.Handle(abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE, c.SRQ.handle)
	}
	if c.SignalAll {
		flags = ioctl.Uint32(abi.UVERBS_ATTR_CREATE_QP_FLAGS, abi.IB_UVERBS_QP_CREATE_SQ_SIG_ALL)
	}
	err := d.channel.Call(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE,
		ioctl.NewHandle(abi.UVERBS_ATTR_CREATE_QP_HANDLE, &qp.handle),
		ioctl.Handle(abi.UVERBS_ATTR_CREATE_QP_PD_HANDLE, qp.pd.handle),
		ioctl.Handle(abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, c.SendCQ.handle),
		ioctl.Handle(abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, c.RecvCQ.handle),
		srq, flags,
		ioctl.Const(abi.UVERBS_ATTR_CREATE_QP_TYPE, kernelQPTypes[c.Type]),
		ioctl.Const(abi.UVERBS_ATTR_CREATE_QP_USER_HANDLE, qp.id),
		ioctl.In(abi.UVERBS_ATTR_CREATE_QP_CAP, abi.Bytes(&caps)),
		ioctl.FD(abi.UVERBS_ATTR_CREATE_QP_EVENT_FD, d.eventFile.Fd()),
		ioctl.Out(abi.UVERBS_ATTR_CREATE_QP_RESP_CAP, abi.Bytes(&caps)),
		ioctl.Out(abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, abi.Bytes(&qp.num)),
		ioctl.DriverIn(in), ioctl.DriverOut(out))
	return qp.num, provider.Caps{
		SendDepth: int(caps.MaxSendWr), RecvDepth: int(caps.MaxRecvWr),
		SendSGEs: int(caps.MaxSendSge), RecvSGEs: int(caps.MaxRecvSge), MaxInline: int(caps.MaxInlineData),
	}, qp.created(err)
}

// setGates also refuses the posts that the state forbids: a card would take
// them in silence.
func (qp *QP) setGates(reason error) {
	send, recv := reason, reason
	if reason == nil {
		if qp.state < StateRTS {
			send = qp.device.fail("post send", fmt.Errorf("%w: it is in %v; connect it first", ErrWrongState, qp.state))
		}
		if qp.config.SRQ != nil {
			recv = qp.device.fail("post receive", provider.Invalid("the queue pair has a shared receive queue; post to that"))
		} else if qp.state == StateReset {
			recv = qp.device.fail("post receive", fmt.Errorf("%w: it is in %v; call Init first", ErrWrongState, qp.state))
		}
	}
	setGate(qp.rings.SendGate(), send)
	setGate(qp.rings.RecvGate(), recv)
}

func (qp *QP) release() error { return qp.rings.Release() }

func (qp *QP) hasWindows() bool {
	holder, ok := qp.rings.(provider.WindowHolder)
	return ok && holder.HasWindows()
}

// Num returns the number by which peers and completions name the queue pair.
func (qp *QP) Num() uint32 { return qp.num }

// PD returns the queue pair's protection domain.
func (qp *QP) PD() *PD { return qp.pd }

// Config returns the settings as they were granted, with sizes that may exceed
// those asked for. SendDepth requests of any kind always fit.
func (qp *QP) Config() QPConfig { return qp.config }

// Close destroys the queue pair. Once it has succeeded, the device uses none of
// the buffers that were posted, and no completion of the queue pair is left to
// poll. Close the windows that are bound through it first.
func (qp *QP) Close() error { return qp.close() }
