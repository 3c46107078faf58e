// Package oracle drives a verbs library through random steps on a fake kernel,
// and shows all that an adapter or a user could see after each. The tests
// module compares Verbena with libmlx5 in this way, and records digests of
// libmlx5's walks, against which the mlx5 provider is tested with no C.
package oracle

import (
	"time"

	"github.com/verbena-rdma/verbena/uverbs"
)

// SharedQueue stands for the SRQ where a queue pair's slot is expected.
const SharedQueue = -1

// Library is an open device with one protection domain. CQs and address
// handles are named by their order of creation, and queue pairs by a slot that
// the caller picks. A datagram's Path is the number of its address handle.
type Library interface {
	Register(buf []byte, access uverbs.Access) (key uint32, err error)
	RegisterDMABuf(buf uverbs.DMABuf, access uverbs.Access) (lkey, rkey uint32, err error)
	AllocMW() (key uint32, err error)
	CreateCQ(depth int) (granted int, err error)
	CreateTimedCQ(depth int) (granted int, err error)
	Moderate(cq, count int, period time.Duration) error
	// CreateSRQ makes the one shared receive queue.
	CreateSRQ(config uverbs.SRQConfig) (granted uverbs.SRQConfig, err error)
	CreateAH(path uverbs.AHAttr) error
	CreateQP(slot int, spec QPSpec) (num uint32, granted Sizes, err error)
	ModifyQP(slot int, attr uverbs.QPAttr, mask uverbs.QPAttrMask) error
	ECE(slot int) uverbs.ECE
	ProposeECE(slot int, peer uverbs.ECE) error
	DestroyQP(slot int) error

	PostSend(slot int, requests []uverbs.SendWR) (int, error)
	PostRecv(slot int, requests []uverbs.RecvWR) (int, error)
	Poll(cq int, into []uverbs.Completion) (int, error)
	// Times are those of the latest Poll.
	Times(cq int) []time.Time
	Arm(cq int, solicitedOnly bool) error
	// TakeEvent waits for one completion event.
	TakeEvent(cq int) error

	Close() error
}

// Sizes are those of a queue pair.
type Sizes struct{ SendDepth, RecvDepth, SendSGEs, RecvSGEs, MaxInline int }

// QPSpec describes a queue pair.
type QPSpec struct {
	Type uverbs.QPType
	Sizes
	SendCQ, RecvCQ    int
	Shared, SignalAll bool
}

// Peer is what a queue pair is connected to.
type Peer struct {
	Path  uverbs.AHAttr
	QPNum uint32
}

// QKey is that of every UD queue pair.
const QKey = 0x11223344

// Connect takes a queue pair from RESET to RTS.
func Connect(library Library, slot int, transport uverbs.QPType, peer Peer) error {
	type move struct {
		attr uverbs.QPAttr
		mask uverbs.QPAttrMask
	}
	initial := move{uverbs.QPAttr{State: uverbs.StateInit, Port: 1}, uverbs.AttrPKeyIndex | uverbs.AttrPort}
	receiving := move{attr: uverbs.QPAttr{State: uverbs.StateRTR}}
	sending := move{uverbs.QPAttr{State: uverbs.StateRTS, SendPSN: 5}, uverbs.AttrSendPSN}
	if transport == uverbs.UD {
		initial.attr.QKey = QKey
		initial.mask |= uverbs.AttrQKey
	} else {
		initial.attr.Access = uverbs.RemoteRead | uverbs.RemoteWrite | uverbs.RemoteAtomic
		initial.mask |= uverbs.AttrAccess
		receiving.attr.Path, receiving.attr.PathMTU, receiving.attr.DestQPNum, receiving.attr.RecvPSN = peer.Path, 1024, peer.QPNum, 5
		receiving.mask = uverbs.AttrPath | uverbs.AttrPathMTU | uverbs.AttrDestQPNum | uverbs.AttrRecvPSN
	}
	if transport == uverbs.RC {
		receiving.attr.ResponderResources, receiving.attr.MinRNRTimer = 4, 12
		receiving.mask |= uverbs.AttrResponderResources | uverbs.AttrMinRNRTimer
		sending.attr.InitiatorDepth, sending.attr.Timeout, sending.attr.Retries, sending.attr.RNRRetries = 4, 14, 6, 5
		sending.mask |= uverbs.AttrInitiatorDepth | uverbs.AttrTimeout | uverbs.AttrRetries | uverbs.AttrRNRRetries
	}
	for _, m := range []move{initial, receiving, sending} {
		if err := library.ModifyQP(slot, m.attr, m.mask|uverbs.AttrState); err != nil {
			return err
		}
	}
	return nil
}
