package mlx5

import (
	"math/bits"

	"github.com/verbena-rdma/verbena/uverbs/work"
)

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

// umrControl is the segment that follows a request's control segment.
func umrControl(flags, listSegments uint32, changes uint64) (s segment) {
	s.set(join(flags<<24, listSegments<<16), changes)
	return s
}

var (
	bindControl = umrControl(umrInline|umrCheckFree|umrTranslationOffset, keyListSegments, bindChanges)
	// An invalidation frees a key only if this queue pair bound it.
	invalidateControl = umrControl(umrInline|umrCheckQP|umrTranslationOffset, 0, invalidateChanges)
)

func (b *block) setUMRControl(control *segment) {
	b[1] = *control
	*(*[2]segment)(b[2:]) = [2]segment{}
}

func (b *block) setBoundKey(bind *work.Bind, qp uint32) {
	*b = block{}
	b[0][0] = bits.ReverseBytes64(join(keyRights[bind.Access%work.WindowBind], qp<<8|bind.NewKey&0xff))
	b[1].set(bind.Range.Addr, uint64(bind.Range.Len))
}

func (b *block) setFreeKey() {
	const noQP = max24
	*b = block{}
	b[0][0] = bits.ReverseBytes64(join(keyFree, noQP<<8))
}

func (b *block) setKeyList(only *work.SGE) {
	*b = block{}
	b[0].setData(only)
}
