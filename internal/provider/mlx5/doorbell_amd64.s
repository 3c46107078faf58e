#include "go_asm.h"
#include "textflag.h"

#define COPY(at) MOVQ at(R9)(SI*1), AX; MOVQ AX, at(DI)

// func ring(bell *doorbell, burst uintptr)
TEXT ·ring(SB), NOSPLIT, $0-16
	MOVQ bell+0(FP), BX
	MOVL doorbell_count(BX), AX
	MOVQ doorbell_last(BX), SI
	MOVQ burst+8(FP), CX
	MOVQ doorbell_record(BX), DX
	MOVQ doorbell_source(BX), R9
	MOVQ (doorbell_register+register_address)(BX), DI
	MOVQ (doorbell_register+register_half)(BX), R8
	XORQ DI, R8

	BSWAPL AX
	MOVL   AX, (DX)
	SFENCE
	TESTQ  CX, CX
	JZ     word

block:
	COPY(0)
	COPY(8)
	COPY(16)
	COPY(24)
	COPY(32)
	COPY(40)
	COPY(48)
	COPY(56)
	ADDQ $const_blockSize, DI
	ADDQ $const_blockSize, SI
	ANDQ doorbell_mask(BX), SI
	SUBQ $const_blockSize, CX
	JGT  block

flush:
	SFENCE
	MOVQ R8, (doorbell_register+register_address)(BX)
	RET

word:
	COPY(0)
	JMP flush
