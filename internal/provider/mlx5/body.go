package mlx5

import (
	"math/bits"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// Inline data follows a word that holds its length and inlineMark.
const (
	inlineHeader = 4
	inlineMark   = 1 << 31
)

// writeBody writes all of a request but its control segment, at an offset in
// the ring. It returns the number of segments with that one, or 0 to refuse.
// Nothing is written for a request that is refused.
func (q *QP) writeBody(wr *work.SendWR, kind body, offset uintptr) (segments uintptr) {
	s := &q.send
	first := (*block)(s.at(offset))
	if wr.Flags > provider.SendFlags {
		return 0
	}
	switch {
	case kind == bodyBind && provider.BindIsValid(wr):
		return s.writeBind(wr.Bind, q.num, offset)
	case kind == bodyInvalidate:
		return s.writeInvalidate(offset)
	case kind == bodyData && len(wr.SGEs) == 0 && uint(len(wr.Inline)-1) < uint(q.caps.MaxInline):
		return 1 + s.writeInline(wr.Inline, offset+segmentSize)
	case provider.CheckSend(wr, q.transport, &q.caps) != nil:
		return 0
	case kind == bodyData:
		segments = 1
	case kind == bodyRemote:
		first[1].setRemote(wr)
		segments = 2
	case kind == bodyAtomic:
		first[1].setRemote(wr)
		first[2].set(wr.Operand, wr.Compare)
		segments = 3
	case kind == bodyDatagram:
		ah := q.addressOf(wr)
		if ah == nil || ah.gate.IsShut() || lengthOf(wr) > uint64(ah.mtu) {
			return 0
		}
		ah.write(first, wr.To)
		segments = datagramSegments
	}
	if len(wr.Inline) != 0 {
		return segments + s.writeInline(wr.Inline, offset+segments*segmentSize)
	}
	for i := range wr.SGEs {
		if sge := &wr.SGEs[i]; sge.Len != 0 {
			(*segment)(s.at(offset + segments*segmentSize)).setData(sge)
			segments++
		}
	}
	return segments
}

func (s *segment) setRemote(wr *work.SendWR) { s.set(wr.RemoteAddr, join(wr.RKey, 0)) }

func (s *sendQueue) writeInline(data []byte, offset uintptr) (segments uintptr) {
	*(*uint32)(s.at(offset)) = bits.ReverseBytes32(uint32(len(data)) | inlineMark)
	whole := unsafe.Slice((*byte)(s.bell.source), s.bell.mask+1)
	if copied := copy(whole[offset&s.bell.mask+inlineHeader:], data); copied < len(data) {
		copy(whole, data[copied:])
	}
	return (inlineHeader + uintptr(len(data)) + segmentSize - 1) / segmentSize
}
