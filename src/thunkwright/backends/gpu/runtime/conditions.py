"""The kernel that decides a graph's conditional node."""

from thunkwright.backends.gpu.runtime.driver import Binary

# The driver supplies cudaGraphSetConditional. The parameters are those of `Test`, after the condition's handle.
_PTX = """
.version 7.0
.target sm_70
.address_size 64

.extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);

.visible .entry set_condition(
    .param .u64 p_handle, .param .u64 p_address, .param .u64 p_size,
    .param .u64 p_low, .param .u64 p_high, .param .u64 p_counts_down)
{
    .reg .pred is_byte, inside, stores;
    .reg .u32 word, flag;
    .reg .u64 condition, address, size, low, high, counts_down, number;

    ld.param.u64 condition, [p_handle];
    ld.param.u64 address, [p_address];
    ld.param.u64 size, [p_size];
    ld.param.u64 low, [p_low];
    ld.param.u64 high, [p_high];
    ld.param.u64 counts_down, [p_counts_down];

    setp.eq.u64 is_byte, size, 1;
    @is_byte ld.u8 word, [address];
    @!is_byte ld.u32 word, [address];
    cvt.u64.u32 number, word;
    setp.ge.u64 inside, number, low;
    setp.le.and.u64 inside, number, high, inside;
    selp.u32 flag, 1, 0, inside;

    setp.ne.u64 stores, counts_down, 0;
    sub.u32 word, word, 1;
    @stores st.u32 [address], word;
    {
        .param .b64 first;
        .param .b32 second;
        st.param.b64 [first], condition;
        st.param.b32 [second], flag;
        call.uni cudaGraphSetConditional, (first, second);
    }
    ret;
}
"""

SET_CONDITION = Binary(_PTX.encode(), "set_condition", (1, 1, 1), (1, 1, 1))
