package wire

import "encoding/binary"

// Parse reads a header from the start of message, and returns what follows it.
func (h *Header) Parse(message []byte) (payload []byte, err error) {
	h.ClearChunks()
	if len(message) < FixedLen {
		return nil, ErrShort
	}
	fixed := (*[FixedLen]byte)(message)
	h.XID, h.Version = binary.BigEndian.Uint32(fixed[:]), binary.BigEndian.Uint32(fixed[word:])
	h.Credits, h.Type = binary.BigEndian.Uint32(fixed[2*word:]), Type(binary.BigEndian.Uint32(fixed[3*word:]))
	switch lists := message[FixedLen:]; {
	case h.Version != Version || h.Type > NoMessage:
	case len(lists) >= noChunksLen && areAbsent((*[noChunksLen]byte)(lists)):
		return message[MinLen:], nil
	case len(lists) >= oneWriteLen && isOneWrite((*[oneWriteLen]byte)(lists)) && cap(h.Writes) > 0 && cap(h.Writes[:1][0]) > 0:
		h.Writes = h.Writes[:1]
		h.Writes[0] = h.Writes[0][:1]
		h.Writes[0][0] = segmentAt(lists[3*word : oneWriteLen])
		return lists[oneWriteLen:], nil
	}
	return h.parseRest(message)
}

// parseRest takes all but the two commonest forms, and those too if h has no room for them yet.
func (h *Header) parseRest(message []byte) (payload []byte, err error) {
	p := parser{rest: message[FixedLen:], segments: MaxSegments}
	switch {
	case h.Version == Version && h.Type == Error:
		// The one message that is shorter than MinLen.
		h.parseError(&p)
	case len(message) < MinLen:
		return nil, ErrShort
	case h.Version != Version:
		return nil, ErrVersion
	case h.Type > NoMessage:
		return nil, ErrType
	default:
		h.parseLists(&p)
	}
	return p.rest, p.err
}

const noChunksLen = MinLen - FixedLen

func areAbsent(lists *[noChunksLen]byte) bool {
	return binary.BigEndian.Uint64(lists[:])|uint64(binary.BigEndian.Uint32(lists[2*word:])) == absent
}

// oneWriteLen is the size of lists that hold only a Write chunk of one segment,
// as those of nearly every READ and its reply do.
const oneWriteLen = 3*word + WriteLen

func isOneWrite(lists *[oneWriteLen]byte) bool {
	return binary.BigEndian.Uint64(lists[:]) == absent<<32|present &&
		binary.BigEndian.Uint32(lists[2*word:]) == 1 && binary.BigEndian.Uint64(lists[3*word+SegmentLen:]) == absent
}

func segmentAt(b []byte) Segment {
	return Segment{binary.BigEndian.Uint32(b), binary.BigEndian.Uint32(b[word:]), binary.BigEndian.Uint64(b[2*word:])}
}

func (h *Header) parseError(p *parser) {
	switch h.Code = ErrorCode(p.word()); h.Code {
	case ErrVers:
		h.Low, h.High = p.word(), p.word()
	case ErrChunk:
	default:
		p.fail(ErrMalformed)
	}
}

func (h *Header) parseLists(p *parser) {
	for p.more() {
		h.Reads = append(h.Reads, ReadSegment{Position: p.word(), Segment: p.segment()})
	}
	for p.more() {
		if len(h.Writes) == MaxWriteChunks {
			p.fail(ErrLimit)
			return
		}
		p.chunk(h.AddWrite())
	}
	if h.HasReply = p.more(); h.HasReply {
		p.chunk(&h.Reply)
	}
}

// parser reads zeros after its first failure, which ends every list.
type parser struct {
	rest     []byte
	segments int // how many more are allowed
	err      error
}

func (p *parser) fail(err error) {
	if p.rest = nil; p.err == nil {
		p.err = err
	}
}

func (p *parser) word() uint32 {
	if len(p.rest) < word {
		p.fail(ErrMalformed)
		return 0
	}
	v := binary.BigEndian.Uint32(p.rest)
	p.rest = p.rest[word:]
	return v
}

func (p *parser) more() bool {
	marker := p.word()
	if marker > present {
		p.fail(ErrMalformed)
	}
	return marker == present
}

func (p *parser) segment() Segment {
	if p.segments--; p.segments < 0 {
		p.fail(ErrLimit)
	}
	if len(p.rest) < SegmentLen {
		p.fail(ErrMalformed)
		return Segment{}
	}
	s := segmentAt(p.rest)
	p.rest = p.rest[SegmentLen:]
	return s
}

func (p *parser) chunk(chunk *Chunk) {
	for count := p.word(); count > 0 && p.err == nil; count-- {
		*chunk = append(*chunk, p.segment())
	}
}
