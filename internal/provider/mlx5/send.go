package mlx5

import (
	"cmp"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/internal/sys"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// PostSend publishes requests up to the first that is refused.
//
// The loop is one function because a call costs half as much as a request. It
// takes exactly what provider.CheckSend allows, and leaves it to that function
// to say why. A refused request may leave bytes in the ring's free part.
func (q *QP) PostSend(wr *work.SendWR, count int) (int, error) {
	s := &q.send
	if s.gate.IsShut() {
		return 0, s.gate.Err()
	}
	left := count
encode:
	for left > 0 && s.head-s.tail < s.depth && wr.Flags <= provider.SendFlags {
		f, offset := s.forms[wr.Op], s.next()
		first := (*block)(unsafe.Add(s.bell.source, offset))
		// size counts the bytes of whole segments.
		size := uintptr(f.headerSize)

		if f.body != bodyData {
			switch f.body {
			case bodyRemote:
				first[1].setRemote(wr)
			case bodyDatagram:
				to := wr.To
				if to == nil || to.QPNum > max24 {
					break encode
				}
				ah, ok := to.Path.(*AH)
				if !ok || ah.context != q.context || ah.gate.IsShut() {
					break encode
				}
				ah.write(first, to)
				if sges := wr.SGEs; len(sges) == 1 && len(wr.Inline) == 0 && uint64(sges[0].Len-1) < ah.mtu {
					(*segment)(s.at(offset + blockSize)).setData(&sges[0])
					size += segmentSize
					goto control
				}
				if provider.LengthOf(wr) > ah.mtu {
					break encode
				}
			case bodyAtomic:
				if !provider.AtomicIsValid(wr) || len(wr.Inline) != 0 {
					break encode
				}
				first[1].setRemote(wr)
				first[2].set(wr.Operand, wr.Compare)
				first[3].setData(&wr.SGEs[0])
				size += segmentSize
				goto control
			case bodyBind:
				if !provider.BindIsValid(wr) {
					break encode
				}
				first.setUMRControl(&bindControl)
				(*block)(s.at(offset+blockSize)).setBoundKey(wr.Bind, q.num)
				(*block)(s.at(offset + 2*blockSize)).setKeyList(&wr.Bind.Range)
				goto control
			case bodyInvalidate:
				first.setUMRControl(&invalidateControl)
				(*block)(s.at(offset + blockSize)).setFreeKey()
				goto control
			default:
				break encode
			}
		}

		if sges := wr.SGEs; len(sges) == 1 && len(wr.Inline) == 0 && sges[0].Len-1 < s.maxMessage {
			(*segment)(s.at(offset + size)).setData(&sges[0])
			size += segmentSize
			goto control
		} else if len(wr.Inline) != 0 {
			if !f.mayInline || len(sges) != 0 || len(wr.Inline) > q.caps.MaxInline {
				break
			}
			size += s.writeInline(offset+size, wr.Inline)
		} else if len(sges) > q.caps.SendSGEs {
			break
		} else if len(sges) == 2 && (sges[0].Len-1)|(sges[1].Len-1) < s.maxMessage/2 {
			// A header and its payload are common enough to skip the loop and its sum.
			(*segment)(s.at(offset + size)).setData(&sges[0])
			(*segment)(s.at(offset + size + segmentSize)).setData(&sges[1])
			size += 2 * segmentSize
		} else {
			var length uint64
			for i := range sges {
				if sge := &sges[i]; sge.Len != 0 {
					(*segment)(s.at(offset + size)).setData(sge)
					size, length = size+segmentSize, length+uint64(sge.Len)
				}
			}
			if length > uint64(s.maxMessage) {
				break
			}
		}

	control:
		first[0].set(
			uint64(s.bell.count)<<40|f.opcode|s.numBits|uint64(size/segmentSize),
			s.controls[(wr.Flags|s.carried)%(2*afterUMR)]|uint64(wr.Imm&f.immMask|wr.RKey&f.keyMask))
		s.head++
		slot := s.slotAt(offset)
		slot.id, slot.retires, slot.op = wr.ID, s.head, f.completes
		s.carried, s.bell.last = f.next, offset
		s.bell.count = uint32(uint16(s.bell.count + uint32(size+blockSize-1)/blockSize))
		if left--; left == 0 {
			sys.RaceRelease()
			if ring(&s.bell, s.burst(count, size)); q.hook != nil {
				q.hook(s.bell.lastRung(), q.num)
			}
			return count, nil
		}
		wr = nth(wr, 1)
	}
	if count == 0 {
		return 0, nil
	}
	return q.stopAt(wr, count-left)
}

// stopAt ends a post at a request that is refused.
func (q *QP) stopAt(refused *work.SendWR, posted int) (int, error) {
	err := q.refusal(refused)
	if s := &q.send; posted != 0 {
		segments := load8(s.at(s.bell.last), controlSegments)
		sys.RaceRelease()
		if ring(&s.bell, s.burst(posted, uintptr(segments)*segmentSize)); q.hook != nil {
			q.hook(s.bell.lastRung(), q.num)
		}
	}
	return posted, err
}

func (s *segment) setRemote(wr *work.SendWR) { s.set(wr.RemoteAddr, join(wr.RKey, 0)) }

// refusal explains why PostSend did not take a request.
func (q *QP) refusal(wr *work.SendWR) error {
	if s := &q.send; s.head-s.tail >= s.depth {
		return provider.ErrQueueFull
	}
	if err := provider.CheckSend(wr, q.transport, &q.caps); err != nil {
		return err
	}
	// What is left is a datagram with a To.
	if ah, ok := wr.To.Path.(*AH); ok && ah.context == q.context {
		return cmp.Or(ah.gate.Err(), provider.CheckDatagram(provider.LengthOf(wr), int(ah.mtu)))
	}
	return provider.ErrForeignPath
}
