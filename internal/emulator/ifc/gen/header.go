package main

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

var (
	commentPattern = regexp.MustCompile(`(?s)/\*.*?\*/`)
	typePattern    = regexp.MustCompile(`(?ms)^(struct|union) mlx5_ifc_(\w+)_bits \{(.*?)^\};`)
	fieldPattern   = regexp.MustCompile(`(?:u8|mlx5_ifc_(\w+)_bits)\s+(\w+)((?:\[\w*\])*);`)
	opcodePattern  = regexp.MustCompile(`MLX5_CMD_OP_(\w+)\s*= (0x[0-9a-f]+),`)
)

// header is what mlx5_ifc.h declares. There, an array of n bytes stands for a
// field of n bits.
type header struct {
	types   map[string]declaration
	opcodes map[string]string
}

type declaration struct {
	union bool
	body  string
}

// field is a place in a structure, in bits. A list has the size zero.
type field struct {
	offset, bits int
	nested       string
}

func parseHeader(text string) header {
	h := header{map[string]declaration{}, map[string]string{}}
	text = commentPattern.ReplaceAllString(text, "")
	for _, m := range typePattern.FindAllStringSubmatch(text, -1) {
		h.types[m[2]] = declaration{m[1] == "union", m[3]}
	}
	for _, m := range opcodePattern.FindAllStringSubmatch(text, -1) {
		h.opcodes[m[1]] = m[2]
	}
	return h
}

// layOut returns the fields of a type, and its size in bits.
func (h header) layOut(name string) (fields map[string]field, size int, err error) {
	d, known := h.types[name]
	if !known || strings.Contains(d.body, "{") {
		return nil, 0, fmt.Errorf("the header has no plain structure %s", name)
	}
	fields = map[string]field{}
	for _, m := range fieldPattern.FindAllStringSubmatch(d.body, -1) {
		f := field{offset: size, bits: 1, nested: m[1]}
		if d.union {
			f.offset = 0
		}
		if f.nested != "" {
			if _, f.bits, err = h.layOut(f.nested); err != nil {
				return nil, 0, err
			}
		}
		for _, dimension := range strings.Split(m[3], "[")[1:] {
			count, err := strconv.ParseInt(strings.TrimSuffix(dimension, "]"), 0, 32)
			if err != nil && dimension != "]" {
				return nil, 0, fmt.Errorf("%s.%s: %w", name, m[2], err)
			}
			f.bits *= int(count)
		}
		fields[m[2]], size = f, max(size, f.offset+f.bits)
	}
	return fields, size, nil
}
