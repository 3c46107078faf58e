package nfs4_test

import (
	"fmt"
	"math/bits"
)

// maxFileSize is six blocks.
const maxFileSize = 6 * exploredBlock

// pattern is the data of a worker's nth write. It depends on the offset, so that
// data in the wrong place shows, and is never zero.
func pattern(n, offset, size int) []byte {
	data := make([]byte, size)
	for i := range data {
		data[i] = patternByte(n, offset+i)
	}
	return data
}

func patternByte(n, offset int) byte { return byte(1 + (n*37+offset)%251) }

// writers is a set of a worker's writes by their numbers, in which 0 is a hole.
type writers uint64

const hole writers = 1

// content is all that a file may hold. A call that was acknowledged leaves one
// choice, and one that failed adds a choice.
type content struct {
	bytes    [maxFileSize]writers
	min, max int // its size
}

func newContent(size int) *content {
	c := &content{min: size, max: size}
	for i := range c.bytes {
		c.bytes[i] = hole
	}
	return c
}

func (c *content) fill(with writers, start, end int, certain bool) {
	for i := start; i < end; i++ {
		if certain {
			c.bytes[i] = 0
		}
		c.bytes[i] |= with
	}
}

func (c *content) write(n, offset, size int, certain bool) {
	if size == 0 {
		return
	}
	c.fill(1<<n, offset, offset+size, certain)
	if c.max = max(c.max, offset+size); certain {
		c.min = max(c.min, offset+size)
	}
}

func (c *content) truncate(size int, certain bool) {
	c.fill(hole, size, maxFileSize, certain)
	if c.min, c.max = min(c.min, size), max(c.max, size); certain {
		c.min, c.max = size, size
	}
}

func (c *content) check(data []byte) error {
	if len(data) < c.min || len(data) > c.max {
		return fmt.Errorf("it has %d bytes, and should have %d to %d", len(data), c.min, c.max)
	}
	for i, got := range data {
		if !c.bytes[i].allow(i, got) {
			return fmt.Errorf("byte %d is %d, and should be from the writes %v", i, got, c.bytes[i].list())
		}
	}
	return nil
}

func (w writers) list() (numbers []int) {
	for ; w != 0; w &= w - 1 {
		numbers = append(numbers, bits.TrailingZeros64(uint64(w)))
	}
	return numbers
}

func (w writers) allow(offset int, value byte) bool {
	if value == 0 {
		return w&hole != 0
	}
	for w &^= hole; w != 0; w &= w - 1 {
		if patternByte(bits.TrailingZeros64(uint64(w)), offset) == value {
			return true
		}
	}
	return false
}

// modelFile is one file, or a worker's part of the shared one.
type modelFile struct {
	// visible is what a read may give, and durable what a crash may leave.
	visible, durable content
	base             int // the offset of the part
}

func newModelFile(base, size int) *modelFile {
	return &modelFile{visible: *newContent(size), durable: *newContent(size), base: base}
}

func (f *modelFile) write(n, offset, size int, acknowledged, stable bool) {
	f.visible.write(n, offset, size, acknowledged)
	f.durable.write(n, offset, size, acknowledged && stable)
}

func (f *modelFile) truncate(size int, acknowledged bool) {
	f.visible.truncate(size, acknowledged)
	f.durable.truncate(size, acknowledged)
}

func (f *modelFile) synced() { f.durable = f.visible }

// lost follows a report that uncommitted data was given up.
func (f *modelFile) lost() { f.visible = f.durable }
