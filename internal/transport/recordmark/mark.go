// Package recordmark is the framing of ONC RPC on a stream (RFC 5531, section 11):
// each fragment follows a word that holds its length and tells whether it is the
// record's last.
package recordmark

import "encoding/binary"

const (
	// Len is the size of a mark.
	Len = 4
	// Last is set in the mark of a record's last fragment.
	Last = 1 << 31
)

// Append appends the mark of a record that has size bytes, below 2 GiB, in one
// fragment.
func Append(dst []byte, size int) []byte {
	return binary.BigEndian.AppendUint32(dst, Last|uint32(size))
}

// Parse reads a mark.
func Parse(mark []byte) (size int, last bool) {
	word := binary.BigEndian.Uint32(mark)
	return int(word &^ Last), word&Last != 0
}
