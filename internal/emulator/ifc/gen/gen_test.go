package main

import (
	"strings"
	"testing"
)

const sample = `
enum { MLX5_CMD_OP_DO_IT   = 0x7a1,
};
struct mlx5_ifc_inner_bits {
	u8 on[0x1]; /* u8 ignored[0x8]; */
	u8 reserved_at_1[0x7];
	u8 number[0x18];
};
union mlx5_ifc_either_bits {
	struct mlx5_ifc_inner_bits inner;
	u8 wide[0x40];
};
struct mlx5_ifc_outer_bits {
	u8 small[0x5];
	u8 reserved_at_5[0x1b];
	union mlx5_ifc_either_bits either;
	struct mlx5_ifc_inner_bits inner;
	u8 name[16][0x8];
	u8 pages[][0x40];
};
`

func TestOffsetsFollowTheHeader(t *testing.T) {
	source, err := generate(parseHeader(sample), "opcodes: DO_IT\ninner: on= number+ # none\nouter: small either\n inner name pages")
	if err != nil {
		t.Fatal(err)
	}
	text := strings.Join(strings.Fields(string(source)), " ")
	for _, want := range []string{
		"OpDoIt Opcode = 0x7a1", "func (Outer) Size() int { return 32 }", "SetOn(v bool) { setFlag(x, 0x0, v) }",
		"Number() uint32 { return get(x, 0x8, 24) }", "SetNumber(v uint32)", "Small() uint8 { return uint8(get(x, 0x0, 5)) }",
		"Either() uint64 { return get64(x, 0x20) }", "Inner() Inner { return Inner(x[12:]) }", "x[16:32]", "Pages() []byte { return x[32:] }",
	} {
		if !strings.Contains(text, want) {
			t.Errorf("no %q in:\n%s", want, source)
		}
	}
	if strings.Contains(text, " On()") || strings.Contains(text, "SetSmall") {
		t.Errorf("an accessor was not asked for:\n%s", source)
	}
}

func TestUnknownNamesAreRefused(t *testing.T) {
	for _, wanted := range []string{"absent:", "inner: ignored", "opcodes: ABSENT", "outer: pages="} {
		if _, err := generate(parseHeader(sample), wanted); err == nil {
			t.Errorf("%q was taken", wanted)
		}
	}
}
