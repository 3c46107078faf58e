package mlx5

import (
	"cmp"
	"runtime"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// maxSegments is the most that a control segment can count.
const maxSegments = 63

type sendQueue struct {
	gate provider.Gate
	// head, tail and depth count requests, and block counts blocks.
	head, tail, depth, block uint16
	// carried is afterUMR or 0.
	carried  work.SendFlags
	bell     doorbell // its source is the ring
	forms    *formTable
	controls controlTable
	// slots has an element for each block, set for those where a request begins.
	slots table[sendSlot]
}

// sendSlot is what a poll needs to know about a request.
type sendSlot struct {
	id uint64
	// retires is the tail once this request has completed, and with it all
	// earlier ones that were not signalled.
	retires uint16
	op      work.Opcode
}

func (s *sendQueue) init(memory *placement, shape *geometry, bell register, spec *provider.QPSpec) {
	s.depth = uint16(shape.caps.SendDepth)
	s.bell = doorbell{
		register: bell,
		record:   memory.word(recordSendBlocks),
		source:   unsafe.Add(memory.ring.Base(), shape.sendOffset()),
		mask:     uintptr(shape.sendBlocks*blockSize - 1),
	}
	s.forms, s.controls = forms[spec.Transport], newControlTable(spec.SignalAll)
	s.slots = newTable[sendSlot](shape.sendBlocks)
}

// at returns the ring's memory at an offset, which wraps.
func (s *sendQueue) at(offset uintptr) unsafe.Pointer {
	return unsafe.Add(s.bell.source, offset&s.bell.mask)
}

// PostSend publishes requests up to the first that is refused.
func (q *QP) PostSend(requests []work.SendWR) (posted int, err error) {
	s := &q.send
	if s.gate.IsShut() {
		return 0, s.gate.Err()
	}
	var last, lastSegments uintptr
	for ; posted < len(requests); posted++ {
		if s.head-s.tail >= s.depth {
			err = provider.ErrQueueFull
			break
		}
		wr := &requests[posted]
		f := &s.forms[wr.Op]
		offset := uintptr(s.block) * blockSize & s.bell.mask
		first := (*block)(unsafe.Add(s.bell.source, offset))

		var segments uintptr
		switch plain := wr.Flags <= provider.SendFlags && hasOneBuffer(wr); {
		case plain && f.body == bodyData:
			first[1].setData(&wr.SGEs[0])
			segments = 2
		case plain && f.body == bodyRemote:
			first[1].setRemote(wr)
			first[2].setData(&wr.SGEs[0])
			segments = 3
		default:
			if segments = q.writeBody(wr, f.body, offset); segments == 0 {
				err = q.refusal(wr)
				goto publish
			}
		}

		flags := s.controls[(wr.Flags|s.carried)%(2*afterUMR)]
		first[0].set(
			join(uint32(s.block)<<8|uint32(f.opcode), q.num<<8|uint32(segments)),
			join(uint32(flags), wr.Imm&f.immMask|wr.RKey&f.keyMask))
		s.head++
		slot := s.slots.at(s.block)
		slot.id, slot.retires, slot.op = wr.ID, s.head, f.completes
		s.block += uint16(blocksOf(segments))
		s.carried = f.next
		last, lastSegments = offset, segments
	}
publish:
	if posted == 0 {
		return 0, err
	}
	// A lone request that fits goes to the adapter whole, which saves it a
	// read. Otherwise the doorbell is the first 8 bytes of the last request.
	var blocks uintptr
	if posted == 1 && lastSegments > 1 && lastSegments*segmentSize <= s.bell.half {
		blocks = blocksOf(lastSegments)
	}
	sys.RaceRelease()
	ring(&s.bell, uintptr(s.block), last, blocks)
	if q.hook != nil {
		q.hook(s.bell.lastRung())
	}
	runtime.KeepAlive(q)
	return posted, err
}

func blocksOf(segments uintptr) uintptr { return (segments + segmentsPerBlock - 1) / segmentsPerBlock }

func hasOneBuffer(wr *work.SendWR) bool {
	return len(wr.SGEs) == 1 && len(wr.Inline) == 0 && wr.SGEs[0].Len-1 < work.MaxSGELen
}

// refusal explains why writeBody did not take a request.
func (q *QP) refusal(wr *work.SendWR) error {
	if err := provider.CheckSend(wr, q.transport, &q.caps); err != nil {
		return err
	}
	if ah := q.addressOf(wr); ah != nil {
		return cmp.Or(ah.gate.Err(), provider.CheckDatagram(lengthOf(wr), ah.mtu))
	}
	return provider.ErrForeignPath
}
