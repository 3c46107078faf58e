package mlx5

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// maxRing keeps a full ring distinct from an empty one under 16-bit counters.
const maxRing = 1 << 15

// A control segment can count 63 segments. On a connected queue pair, requests
// with data stay well below the entry's size, but a datagram can fill it.
const (
	maxSendEntry     = 16 * blockSize
	maxDatagramEntry = 15 * blockSize
)

// limits are the largest entries and rings that the adapter takes.
type limits struct {
	sendEntry, recvEntry             int // bytes
	sendBlocks, recvDepth, srqLength int
}

func newLimits(r *abi.Mlx5IbAllocUcontextResp) limits {
	return limits{
		sendEntry:  min(int(r.MaxSqDescSz), maxSendEntry),
		recvEntry:  int(r.MaxRqDescSz),
		sendBlocks: int(min(r.MaxSendWqebb, maxRing)),
		recvDepth:  int(min(r.MaxRecvWr, maxRing)),
		srqLength:  int(min(r.MaxSrqRecvWr, maxRing)),
	}
}

// geometry is the shape of a queue pair's buffer: the receive ring, then the
// send ring.
type geometry struct {
	caps       provider.Caps
	recvStride int
	sendBlocks int
}

func (g *geometry) sendOffset() int { return g.caps.RecvDepth * g.recvStride }
func (g *geometry) size() int       { return g.sendOffset() + g.sendBlocks*blockSize }

func tooLarge(field string, asked, most int) error {
	return fmt.Errorf("%w: %s is %d, and can be at most %d here", provider.ErrTooLarge, field, asked, most)
}

func (l *limits) plan(spec *provider.QPSpec) (geometry, error) {
	// Within this no single SGE is too long either.
	g := geometry{caps: provider.Caps{MaxMessage: min(spec.Caps.MaxMessage, work.MaxSGELen)}}
	if err := l.planSend(&g, spec.Transport, spec.Caps); err != nil || spec.SRQ != nil {
		return g, err
	}
	return g, l.planRecv(&g, spec.Caps)
}

// planSend gives every request room for the largest kind. On a connected queue
// pair that is a bind, so sizing for sends alone would overrun the ring.
func (l *limits) planSend(g *geometry, transport provider.Transport, want provider.Caps) error {
	header := bindSegments * segmentSize
	room := l.sendEntry - header
	if transport == provider.UD {
		header = datagramSegments * segmentSize
		room = min(l.sendEntry, maxDatagramEntry) - header
	}
	if most := room / segmentSize; want.SendSGEs > most {
		return tooLarge("SendSGEs", want.SendSGEs, most)
	}
	if most := room - inlineHeader; want.MaxInline > most {
		return tooLarge("MaxInline", want.MaxInline, most)
	}
	sges := max(want.SendSGEs, 1)
	entry := roundUp(header+max(sges*segmentSize, inlineHeader+want.MaxInline), blockSize)
	if most := l.sendBlocks * blockSize / entry; want.SendDepth > most {
		return tooLarge("SendDepth", want.SendDepth, most)
	}
	ring := powerOfTwo(max(want.SendDepth, 1) * entry)
	g.sendBlocks = ring / blockSize
	g.caps.SendDepth, g.caps.SendSGEs, g.caps.MaxInline = ring/entry, sges, entry-header-inlineHeader
	return nil
}

func (l *limits) planRecv(g *geometry, want provider.Caps) error {
	if most := l.recvEntry / segmentSize; want.RecvSGEs > most {
		return tooLarge("RecvSGEs", want.RecvSGEs, most)
	}
	if want.RecvDepth > l.recvDepth {
		return tooLarge("RecvDepth", want.RecvDepth, l.recvDepth)
	}
	g.caps.RecvSGEs = powerOfTwo(want.RecvSGEs)
	g.recvStride = g.caps.RecvSGEs * segmentSize
	// The send ring follows, and must begin on a block.
	g.caps.RecvDepth = max(powerOfTwo(want.RecvDepth), blockSize/g.recvStride)
	return nil
}
