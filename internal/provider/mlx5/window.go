package mlx5

import "github.com/verbena-rdma/verbena/uverbs/work"

// A window is a memory key that points into another. A request to change one
// is a block of control, a block with the key's new context and, for a bind, a
// block that lists what the key points to. The ring may wrap between any two.
const (
	invalidateSegments = 2 * segmentsPerBlock
	bindSegments       = 3 * segmentsPerBlock
	keyListSegments    = segmentsPerBlock // one entry, padded
)

// The flags of the request.
const (
	umrCheckQP           = 1 << 3
	umrTranslationOffset = 1 << 4
	umrCheckFree         = 1 << 5
	umrInline            = 1 << 7
)

// The fields of the context that the request changes.
const (
	changeLength      = 1 << 0
	changeStart       = 1 << 6
	changeKey         = 1 << 13
	changeQP          = 1 << 14
	changeLocalWrite  = 1 << 18
	changeRemoteRead  = 1 << 19
	changeRemoteWrite = 1 << 20
	changeAtomic      = 1 << 21
	changeFree        = 1 << 29

	invalidateChanges = changeFree | changeKey | changeQP
	bindChanges       = invalidateChanges | changeLength | changeStart |
		changeLocalWrite | changeRemoteRead | changeRemoteWrite | changeAtomic
)

// The first word of the context.
const (
	keyRemoteRead  = 0x10 << 8
	keyRemoteWrite = 0x20 << 8
	keyAtomic      = 0x40 << 8
	keyFree        = 0x40 << 24
)

// keyRights is indexed by a window's access, which never has LocalWrite.
var keyRights = func() (rights [work.WindowBind]uint32) {
	for access := range work.WindowBind {
		for right, bit := range map[work.Access]uint32{work.RemoteRead: keyRemoteRead, work.RemoteWrite: keyRemoteWrite, work.RemoteAtomic: keyAtomic} {
			if access&right != 0 {
				rights[access] |= bit
			}
		}
	}
	return rights
}()

func (b *block) setUMR(flags, listSegments uint32, changes uint64) {
	b[1].set(join(flags<<24, listSegments<<16), changes)
	b[2], b[3] = segment{}, segment{}
}

func (b *block) setKeyContext(state, qp uint32, key uint8, start, length uint64) {
	b[0].set(join(state, qp<<8|uint32(key)), 0)
	b[1].set(start, length)
	b[2], b[3] = segment{}, segment{}
}

func (s *sendQueue) writeBind(bind *work.Bind, qp uint32, offset uintptr) (segments uintptr) {
	(*block)(s.at(offset)).setUMR(umrInline|umrCheckFree|umrTranslationOffset, keyListSegments, bindChanges)
	(*block)(s.at(offset+blockSize)).setKeyContext(keyRights[bind.Access%work.WindowBind], qp, uint8(bind.NewKey), bind.Range.Addr, uint64(bind.Range.Len))
	list := (*block)(s.at(offset + 2*blockSize))
	list[0].setData(&bind.Range)
	list[1], list[2], list[3] = segment{}, segment{}, segment{}
	return bindSegments
}

// writeInvalidate frees the key in the control segment, if this queue pair
// bound it.
func (s *sendQueue) writeInvalidate(offset uintptr) (segments uintptr) {
	const noQP = max24
	(*block)(s.at(offset)).setUMR(umrInline|umrCheckQP|umrTranslationOffset, 0, invalidateChanges)
	(*block)(s.at(offset+blockSize)).setKeyContext(keyFree, noQP, 0, 0, 0)
	return invalidateSegments
}
